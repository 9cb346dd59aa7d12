"""Makes, changes and runs GGUF files for the tests."""

import random

import gguf
import numpy as np
import torch

import trimtab
from tests.support.oracles import LLAMA_CPP, call, require
from tests.support.tiny import load_stock
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.formats.gguf.header import read_gguf

IDS = random.Random(0).choices(range(2, 300), k=70)


def export(folder, out, quant="f16", **options):
    trimtab.export(trimtab.ExportOptions(model=folder, quant=quant, out=out, **options))
    return out


def load(file, threads=1, **options):
    return Engine(GgufModel(read_gguf(file)), threads, **options)


def engine_logits(file, ids=IDS, **options):
    engine = load(file, **options)
    return engine.logits(engine.feed(ids))


def stock_logits(folder, ids=IDS):
    return load_stock(folder)(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def error(actual, expected):
    """Return the typical token's error, relative to the logits' size. A few tokens may be routed otherwise."""
    return np.quantile(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1), 0.8)


def kl(expected, actual):
    p, q = (torch.tensor(logits).log_softmax(-1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def same_tensors(first, second):
    ours, theirs = tensors_of(first), tensors_of(second)
    return ours.keys() == theirs.keys() and all(np.allclose(ours[name].data, theirs[name].data) for name in ours)


def rewrite(file, out, metadata=(), tensors=(), widen=False):
    """Copy a GGUF through the format's own library. None removes a key or a tensor; `widen` makes all float32."""
    reader = gguf.GGUFReader(file)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    keys |= dict(metadata)
    writer = gguf.GGUFWriter(out, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for tensor in reader.tensors:
        if widen:
            writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        elif tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in dict(tensors).items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def split(file, folder, *flags):
    """Split a GGUF with llama.cpp's own tool, and return the parts."""
    call(require(LLAMA_CPP / "bin/llama-gguf-split"), "--split-max-tensors", 20, *flags, file, folder / "part")
    return sorted(folder.glob("part-*.gguf"))


def long_rope(file, out):
    factors = {"short": np.float32([1, 1.5, 1.2, 2]), "long": np.float32([2, 3, 9, 20])}
    keys = {"phi3.rope.scaling.original_context_length": 128, "phi3.rope.scaling.attn_factor": 1.2}
    return rewrite(file, out, keys, {f"rope_factors_{name}.weight": values for name, values in factors.items()})
