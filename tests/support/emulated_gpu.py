"""Runs trimtab on a GPU that is emulated on the CPU, and counts what a real one would be asked to do.

    python -m tests.support.emulated_gpu GIGABYTES '[["export", "MODEL", "--json", ...], ...]'

Each command's own output is followed by a JSON line of counts. A tensor is on the GPU if its storage is marked so.
Mixing devices raises, as it does under CUDA. The C quantizer stands in for the Triton kernels.
"""

import json
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
H100 = {"major": 9, "minor": 0, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
PROPERTIES = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
MAY_MIX = {"copy_", "view_as", "expand_as", "new_tensor", "__set__", "_has_compatible_shallow_copy_type"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "_local_scalar_dense", "set_"}
WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "masked_select", "equal", "_linalg_check_errors"}
FLOATS_ONLY = {"mm", "bmm", "mv", "dot", "addmm"}

counts = Counter()
placing = threading.local()  # `on_gpu` is where the running call puts what it makes, if it says


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def put_on_gpu(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "on_gpu"):
        storage.on_gpu = True
        counts["held_bytes"] += storage.nbytes()
        counts["peak_bytes"] = max(counts["peak_bytes"], counts["held_bytes"])
        weakref.finalize(storage, counts.subtract, held_bytes=storage.nbytes())


def pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().pinned = True
    return copy


def count_transfer(tensor, to_gpu, non_blocking=False):
    """A copy waits for the GPU, unless it is told not to and the host's side is pinned. torch pins a download's."""
    counts["uploaded_bytes" if to_gpu else "downloaded_bytes"] += tensor.nbytes
    counts["syncs"] += not (non_blocking and (not to_gpu or hasattr(tensor.untyped_storage(), "pinned")))


@contextmanager
def placed(is_gpu):
    placing.on_gpu = is_gpu
    try:
        yield
    finally:
        placing.on_gpu = None


def is_gpu(device):
    return torch.device(device).type == "cuda"


class Kernels(TorchDispatchMode):
    """Puts each operator's outputs where its inputs are, and counts it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            inputs = tensors_in(args, kwargs)
            place = getattr(placing, "on_gpu", None)
            if place is False or operator.is_view or not (place or any(map(on_gpu, inputs))):
                return result
            name = operator.overloadpacket.__name__
            if name in FLOATS_ONLY and not inputs[0].is_floating_point():
                raise RuntimeError(f"CUDA has no {name} for {inputs[0].dtype}")
            for output in tensors_in(result):
                put_on_gpu(output)
            has_mask = name == "index" and any(index.dtype == torch.bool for index in inputs[1:])
            counts["launches"] += name not in NO_KERNEL
            counts["syncs"] += name in WAITING or has_mask
            return result


class Devices(TorchFunctionMode):
    """Answers for the GPU wherever a device is named or asked for."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return PROPERTIES[function] if function in PROPERTIES and on_gpu(args[0]) else function(*args)
        if function is Tensor.backward:
            with self:  # which is otherwise off inside this call
                return torch.autograd.backward(args[0], kwargs.get("gradient"))
        if function is Tensor.pin_memory:
            return pinned(args[0])
        if function in MOVES and not args[0].is_meta:
            return self.move(function, *args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            return self.make(function, args, kwargs)

        tensors = tensors_in(args, kwargs)
        if not any(map(on_gpu, tensors)):
            return function(*args, **kwargs)
        self.check_together(name, args, tensors)
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU is no NumPy array")
        if name == "tolist":
            count_transfer(args[0], to_gpu=False)
        if name == "new_tensor":
            return self.make(function, args, kwargs | {"device": GPU})
        with placed(on_gpu(args[0]) if name in ("copy_", "__setitem__") else None):
            return function(*args, **kwargs)

    def move(self, function, tensor, *args, copy=False, **kwargs):
        if function in (Tensor.cpu, Tensor.cuda):
            to_gpu = function is Tensor.cuda
            dtype = None
        elif args and isinstance(args[0], Tensor):
            to_gpu = on_gpu(args[0])
            dtype = args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if device and device.type == "meta":
                return function(tensor, *args, **kwargs)
            to_gpu = is_gpu(device) if device else on_gpu(tensor)
        crosses = to_gpu != on_gpu(tensor)
        if crosses:
            count_transfer(tensor, to_gpu, kwargs.get("non_blocking", False))
        with placed(to_gpu):
            return tensor.to(dtype or tensor.dtype, copy=copy or crosses)

    def make(self, function, args, kwargs):
        to_gpu = is_gpu(kwargs["device"])
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return self.move(Tensor.to, args[0], kwargs["device"], kwargs.get("dtype"))
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        with placed(to_gpu):
            made = function(*args, **kwargs | {"device": "cpu"})
        if to_gpu and function.__name__ in FROM_HOST:
            made = made.clone()
            put_on_gpu(made)
            count_transfer(made, to_gpu)
        return made

    def check_together(self, name, args, tensors):
        on_host = [tensor for tensor in tensors if tensor.ndim and not on_gpu(tensor)]
        if name in ("__getitem__", "__setitem__"):
            indices = tensors_in(args[1])
            if not on_gpu(args[0]) and any(map(on_gpu, indices)):
                raise RuntimeError("A tensor on the CPU is indexed by one on the GPU")
            if indices and any(value.ndim and on_gpu(value) != on_gpu(args[0]) for value in tensors_in(args[2:])):
                raise RuntimeError("Values are put at indices on another device")
        elif on_host and name not in MAY_MIX:
            raise RuntimeError(f"{name} is given tensors on the GPU and on the CPU")
        if name in ("__getitem__", "__setitem__", "copy_"):
            for tensor in on_host:
                count_transfer(tensor, on_gpu(args[0]))


def as_kernel(function, launches):
    """Return a function of the C quantizer's, as one that takes tensors on the GPU and launches so many kernels."""

    def launch(*arguments):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            tensors = tensors_in(arguments)
            assert all(map(on_gpu, tensors))
            counts["launches"] += launches + sum(not tensor.is_contiguous() for tensor in tensors)
            result = function(*arguments)
            for output in tensors_in(result):
                put_on_gpu(output)
            return result

    return launch


def install(memory):
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.mem_get_info = lambda *_: (memory - counts["held_bytes"], memory)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=memory, **H100)
    torch.cuda.get_device_capability = lambda *_: (H100["major"], H100["minor"])
    torch.cuda.synchronize = lambda *_: counts.update(syncs=1)
    torch.cuda.memory_reserved = lambda *_: 0
    torch.cuda.memory_allocated = lambda *_: 0
    torch.autograd.has_torch_function = lambda _: False  # so that the modes stay on in a backward pass's hooks
    torch.Generator = HostGenerator
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda *_: None
    # Tensors are saved for recomputation inside an operation, where the emulation is off and their device is the CPU.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: tensor.shape
    autocast = torch.autocast
    torch.autocast = lambda device_type, *rest, **more: autocast("cpu", *rest, **more)

    if find_spec("trimtab.quantize.backends"):  # 0.1.0, which the benchmark runs too, has no kernels
        from trimtab.quantize import backends, native

        kernels = SimpleNamespace(fit=as_kernel(native.fit, 1), quantize=as_kernel(native.quantize, 2))
        backends.checked_triton = lambda *_: kernels

    run = threading.Thread.run

    def run_emulated(thread):
        with Devices(), Kernels():
            run(thread)

    threading.Thread.run = run_emulated


class HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def main(gigabytes, commands):
    import transformers.modeling_utils  # noqa: F401  # it would look for a GPU's libraries if it were imported later

    from trimtab.cli.app import app

    install(int(float(gigabytes) * 1e9))
    for command in json.loads(commands):
        held = counts["held_bytes"]
        counts.clear()
        counts["held_bytes"] = held
        with Devices(), Kernels():
            status = app(command, standalone_mode=False)
        print(json.dumps({"status": status or 0, **counts}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
