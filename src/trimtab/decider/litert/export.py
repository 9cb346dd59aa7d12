"""Writes a LiteRT bundle's folder: the graphs, the head, the tokenizer, a model card and a manifest."""

import os
import shutil
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import cast

from trimtab.decider.backbone import TransformersBackbone
from trimtab.decider.device.files import MANIFEST, BundleManifest, hashes
from trimtab.decider.files import read_requests
from trimtab.decider.litert.graph import RUN_THE_CHECKPOINT, check_family, write_graphs
from trimtab.decider.litert.search import PrecisionSearch
from trimtab.decider.litert.weights import round_to_nearest
from trimtab.decider.loading import find_checkpoint, fingerprint, open_bundle, open_checkpoint
from trimtab.decider.parity import DecisionGateResult
from trimtab.decider.results import BundleSummary
from trimtab.errors import CheckFailed, InputError
from trimtab.formats.safetensors.spill import Budget
from trimtab.layerwise.workspace import scratch_beside
from trimtab.models.card import card_metadata, markdown_text
from trimtab.models.source import LICENCES, Source
from trimtab.pipeline.job import Data
from trimtab.system.outputs import check_free, publish
from trimtab.system.terminal import note

GRAPHS = "model.tflite"
DEFAULT_LENGTHS = (512, 1024, 2048)


def export_bundle(
    model: str, data: Data, type: str, lengths: list[int], device: str, out: Path | None
) -> tuple[Path, BundleSummary]:
    """Write a bundle whose matrices are all of one `type`, or with data the smallest mix that passes the gate."""
    source = find_checkpoint(model)
    out = out or Path(f"{Path(source.public_name).name}-litert")
    check_free(out, source.folder)
    requests = read_requests(data.files, data.format.encoding)
    holdout = read_requests(data.holdout, data.format.encoding)
    bundle = BundleWriter(source, device, lengths)
    search = PrecisionSearch(bundle.decider, requests, holdout, bundle.lengths[-1], data.tokens) if requests else None

    with scratch_beside(out, Budget(host=0), bundle.half_bytes) as work:
        folder = work / "unfinished"
        gate = bundle.write_graphs(folder, search or type)
        size = (folder / GRAPHS).stat().st_size
        summary = BundleSummary(
            bytes=size,
            calibration_tokens=search.tokens if search else 0,
            lengths=bundle.lengths,
            share_of_16_bit=size / bundle.half_bytes,
            matrices=Counter(type for type in bundle.types.values() if type != "float32"),
            unquantized=[name for name, type in bundle.types.items() if type == "float32"],
            gate=gate,
        )
        bundle.write_card(folder, summary.describe(), gate)
        bundle.write_manifest(folder, out)
        return publish(folder, out), summary


class BundleWriter:
    """Loads a decider's checkpoint whole, and refuses a family or a length for which there can be no graph."""

    def __init__(self, source: Source, device: str, lengths: list[int]) -> None:
        self._source = source
        self.decider = open_checkpoint(source, device)
        backbone = cast(TransformersBackbone, self.decider.backbone)
        self._decoder = backbone.decoder
        context = backbone.context
        self.lengths = lengths or [length for length in DEFAULT_LENGTHS if length <= context] or [DEFAULT_LENGTHS[0]]
        longest = self.lengths[-1]
        if longest > context:
            raise InputError(f"A length of {longest:,} is more than the model takes; give --lengths up to {context:,}.")
        check_family(source.name, self._decoder.config)
        self.half_bytes = 2 * sum(parameter.numel() for parameter in self._decoder.parameters())
        self.types: dict[str, str] = {}  # of each parameter, once the graphs are written

    def write_graphs(self, folder: Path, precision: str | PrecisionSearch) -> DecisionGateResult | None:
        """Write all that is needed to run, with matrices of one type, or of the search's first recipe that passes."""
        folder.mkdir()
        self.decider.head.write(folder)
        for path in (path for pattern in ("tokenizer.json", *LICENCES) for path in self._source.folder.glob(pattern)):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
        if isinstance(precision, str):
            matrices = round_to_nearest(self._decoder, precision)
            gate = None
            write_graphs(self._decoder, matrices, self.lengths, folder / GRAPHS)
        else:
            for matrices in precision.recipes():
                write_graphs(self._decoder, matrices, self.lengths, folder / GRAPHS)
                gate = precision.judge(open_bundle(str(folder)))
                if gate.passed:
                    break
                note(gate.describe_verdict())
            else:
                raise CheckFailed(f"No bundle passes the gate, even with float16 matrices; {RUN_THE_CHECKPOINT}.")
        types = {f"{name}.weight": matrix.type for name, matrix in matrices.items()}
        self.types = {name: types.get(name, "float32") for name, _ in self._decoder.named_parameters()}
        return gate

    def write_manifest(self, folder: Path, out: Path) -> None:
        """Hash the folder's files. A local source is named by its path from `out`, where the folder will be."""
        source = self._source
        relative = Path(os.path.relpath(source.folder.resolve(), out.resolve())).as_posix()  # a dot starts no hub name
        manifest = BundleManifest(
            trimtab_version=version("trimtab"),
            source=source.pinned_name if source.revision else relative,
            source_fingerprint=fingerprint(source),
            lengths=self.lengths,
            tensors=self.types,
            files=hashes(sorted(folder.iterdir())),
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))

    def write_card(self, folder: Path, description: str, gate: DecisionGateResult | None) -> None:
        measured = "It has not been through the gate: `trimtab gate` does that."
        if gate:
            measured = markdown_text(" ".join(["On LiteRT's CPU runtime:", *gate.findings(), gate.describe_verdict()]))
        card = f"""{card_metadata(self._source, "litert", "text-classification", "decider")}

# {markdown_text(self._source.public_name)}, for LiteRT

`{GRAPHS}` has a row-prefill graph for each length L: `ids` int32 [1,L] and `valid` float32 [1,L] in, and `hidden`
float32 [1,L,d] out. The pointer head beside it scores a question's options from those states. `{MANIFEST}` has each
file's SHA-256 and each tensor's type. The original's licence applies.

{markdown_text(description)}

{measured}

Run it with `trimtab decide ask`, and check a phone against it with `trimtab device rows`.
"""
        (folder / "README.md").write_text(card, encoding="utf-8")
