"""`trimtab export --to litert`."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.commands.export import BundleResult, ExportOptions
from trimtab.decider import loading as opening
from trimtab.decider.decider import Decider
from trimtab.decider.device.files import MANIFEST, BundleManifest, hashes
from trimtab.decider.files import read_requests
from trimtab.decider.litert.choose import Search
from trimtab.decider.litert.graph import check_family, write_graphs
from trimtab.decider.litert.tflite import Stored
from trimtab.decider.litert.weights import plain
from trimtab.decider.stock import StockBackbone
from trimtab.errors import CheckFailed, InputError
from trimtab.layerwise.workspace import scratch_beside
from trimtab.models.card import card_metadata
from trimtab.models.source import LICENCES, Source
from trimtab.outputs import check_free, publish
from trimtab.terminal import note

GRAPHS = "model.tflite"
DEFAULT_LENGTHS = (512, 1024, 2048)


def run(options: ExportOptions) -> BundleResult:
    source = opening.find_checkpoint(options.model)
    out = options.out or Path(f"{Path(source.public_name).name}-litert")
    check_free(out, source.folder)
    requests, holdout = read_requests(options.data), read_requests(options.holdout)
    decider = opening.open_checkpoint(source, options.device)
    backbone = decider.backbone
    assert isinstance(backbone, StockBackbone)
    decoder, lengths = backbone.decoder, _lengths(options, backbone.context)
    check_family(source.name, decoder.config)
    search = Search(decider, backbone, requests, holdout, lengths[-1], options.tokens) if requests else None
    type = "float16" if options.quant in (None, "f16") else str(options.quant)
    recipes: Iterator[dict[str, Stored]] = search.recipes() if search else iter([plain(decoder, type)])
    half_bytes = 2 * sum(one.numel() for one in decoder.parameters())

    with scratch_beside(out, 0, half_bytes) as work:
        (folder := work / "unfinished").mkdir()
        _write_companions(source, decider, folder)
        for matrices in recipes:
            write_graphs(decoder, matrices, lengths, folder / GRAPHS)
            if not (gate := search and search.judge(opening.open_bundle(str(folder)))) or gate.passed:
                break
            note(gate.verdict())
        else:
            raise CheckFailed("No bundle passes the gate, even with float16 matrices; run the checkpoint instead.")
        tensors = _types(decoder, matrices)
        result = BundleResult(
            out="",
            quant="mixed" if search else options.quant or "f16",
            bytes=(size := (folder / GRAPHS).stat().st_size),
            calibration_tokens=search.tokens if search else 0,
            lengths=lengths,
            share_of_16_bit=size / half_bytes,
            matrices=Counter(one.type for one in matrices.values()),
            unquantized=[name for name, type in tensors.items() if type == "float32"],
            gate=gate or None,
        )
        _write_card(source, folder, result)
        manifest = BundleManifest(
            trimtab_version=version("trimtab"),
            source=source.name if source.revision else _way(out, source.folder),
            source_fingerprint=opening.fingerprint(source),
            lengths=lengths,
            tensors=tensors,
            files=hashes(sorted(folder.iterdir())),
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))
        result.out = str(publish(folder, out))
    return result


def _lengths(options: ExportOptions, context: int) -> list[int]:
    lengths = options.lengths or [one for one in DEFAULT_LENGTHS if one <= context] or [DEFAULT_LENGTHS[0]]
    if lengths[-1] > context:
        raise InputError(f"A length of {lengths[-1]:,} is more than the model takes; give --lengths up to {context:,}.")
    return lengths


def _way(start: Path, end: Path) -> str:
    """It opens with a dot, as no hub name does."""
    return Path(os.path.relpath(end.resolve(), start.resolve())).as_posix()


def _types(decoder: Any, matrices: Mapping[str, Stored]) -> dict[str, str]:
    types = {f"{name}.weight": one.type for name, one in matrices.items()}
    return {name: types.get(name, "float32") for name, _ in decoder.named_parameters()}


def _write_companions(source: Source, decider: Decider, folder: Path) -> None:
    decider.head.write(folder)
    for path in (path for pattern in ("tokenizer.json", *LICENCES) for path in source.folder.glob(pattern)):
        if path.is_file():
            shutil.copyfile(path, folder / path.name)


def _write_card(source: Source, folder: Path, result: BundleResult) -> None:
    measured = "It has not been through the gate: `trimtab gate` does that."
    if gate := result.gate:
        measured = " ".join(["On LiteRT's CPU runtime:", *gate.findings(), gate.verdict()])
    card = f"""{card_metadata(source, "litert", "text-classification", "decider")}

# {source.public_name}, for LiteRT

`{GRAPHS}` has a row-prefill graph for each length L: `ids` int32 [1,L] and `valid` float32 [1,L] in, and `hidden`
float32 [1,L,d] out. The pointer head beside it scores a question's options from those states. `{MANIFEST}` has each
file's SHA-256 and each tensor's type. The original's licence applies.

{result.describe()}

{measured}

Run it with `trimtab decide ask`, and check a phone against it with `trimtab device rows`.
"""
    (folder / "README.md").write_text(card, encoding="utf-8")
