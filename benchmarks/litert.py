"""Puts two bundles that the gate must catch through it, and ours on the GPU. Prints JSON lines.

`stock_int4` needs ai-edge-quantizer, and `gpu` a Vulkan driver.
"""

import argparse
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from runs import report

import trimtab
from trimtab.decider.litert import export, ops
from trimtab.decider.litert.tflite import Matrix
from trimtab.decider.litert.weights import matrices_of


def bundle(args, name: str) -> Path:
    trimtab.export(trimtab.ExportOptions(model=args.decider, to="litert", lengths=128, out=args.work / name))
    return args.work / name


def gate(args, name: str, candidate: Path, data: Path) -> None:
    result = trimtab.gate(trimtab.GateOptions(original=args.decider, candidate=candidate, data=data))
    report(work=name, **result.model_dump(include={"passed", "failures", "rows", "max_error", "mean_error", "top1"}))


def head(args, count: int) -> Path:
    path = args.work / f"{count}.jsonl"
    path.write_bytes(b"\n".join(args.data.read_bytes().splitlines()[:count]))
    return path


def stock_int4(args) -> None:
    """Gate Google's own int4 recipe, applied to our graph in float32."""
    from ai_edge_quantizer import quantizer, recipe

    def unrounded(decoder, type):
        return {name: Matrix("float32", np.asarray(one)) for name, one in matrices_of(decoder).items()}

    with mock.patch.object(export, "round_to_nearest", unrounded):
        folder = bundle(args, "int4")
    rounded = quantizer.Quantizer(str(folder / "model.tflite"), recipe.dynamic_wi4_afp32()).quantize()
    rounded.export_model(str(args.work / "int4.tflite"))
    (args.work / "int4.tflite").replace(folder / "model.tflite")
    report(work="stock int4", bytes=(folder / "model.tflite").stat().st_size)
    gate(args, "stock int4", folder, head(args, 40))


def gpu(args) -> None:
    with mock.patch.object(ops, "l2_norm", lambda x, eps: x * ((x * x).reduce("SUM") + eps).apply("RSQRT")):
        unprotected = bundle(args, "unprotected")
    ours = bundle(args, "ours")
    rows = args.work / "rows"
    trimtab.device_rows(trimtab.DeviceRowsOptions(bundle=ours, data=head(args, args.gpu_requests), out=rows))
    for folder, precision in ((unprotected, "fp16"), (ours, "fp16"), (ours, "fp32")):
        out = args.work / f"{folder.name}-{precision}.json"
        name = f"{folder.name}, {precision}"
        flags = {"data": rows / "rows_L128.json", "accelerator": "gpu", "precision": precision, "out": out}
        trimtab.device_run(trimtab.DeviceRunOptions(bundle=folder, **flags))
        outcomes = json.loads(out.read_text())["runs"][0]["rows"]
        report(work=name, **{fault: sum(one[fault] for one in outcomes) for fault in ("all_zero", "non_finite")})
        gate(args, name, out, rows)


def main() -> None:
    parts = {part.__name__: part for part in (stock_int4, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decider")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines of requests")
    parser.add_argument("--work", nargs="+", required=True, choices=parts)
    parser.add_argument("--gpu-requests", type=int, default=2, help="few, as a software GPU is slow")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        names = args.work
        args.work = Path(work)
        for name in names:
            parts[name](args)


if __name__ == "__main__":
    main()
