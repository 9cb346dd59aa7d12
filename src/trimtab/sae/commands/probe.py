"""`trimtab features probe`."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.evaluate.report import render_page
from trimtab.layerwise.loading import Model
from trimtab.layerwise.workspace import scratch_beside, state_budget
from trimtab.outputs import check_free, publish, unused
from trimtab.sae.cache import FeatureCache, write_tensors
from trimtab.sae.caching import SHARD_TOKENS
from trimtab.sae.examples import ROLES, SPLITS, whole_rows
from trimtab.sae.excerpts import Reader
from trimtab.sae.inputs import reopen
from trimtab.sae.manifest import CACHE, PROBE, PROBE_WEIGHTS, ProbeManifest
from trimtab.sae.options import FeaturesProbeOptions
from trimtab.sae.probe import Inputs, Probe, contributions, macro
from trimtab.sae.results import Behind, FeaturesProbeResult, Topic
from trimtab.sae.sites import Site, activations, width_at
from trimtab.terminal import progress

REPORT = "report.html"
FEATURES_SHOWN = 8


def run(options: FeaturesProbeOptions) -> FeaturesProbeResult:
    cache = FeatureCache.open(options.cache)
    check_free(out := options.out or unused(Path(f"{options.cache.resolve()}-probe")))
    if empty := [split for split in ("train", "test") if not cache.manifest.splits[split]]:
        raise InputError(
            f'{options.cache} has no {empty[0]} records; add records, or give some "split": "{empty[0]}", '
            "and cache the data again."
        )
    if not _labels(cache, "train").any() or not (tested := _labels(cache, "test")).any() or not len(cache.col):
        raise InputError(
            f"{options.cache} needs features, and topics in both its training and its test records; "
            "tag more of the text, like <math>...</math>, and cache it again."
        )
    model, encoder, origin = reopen(cache.manifest.origin, options)
    sites = [file.layout.site for file in encoder.saes]
    layers = torch.tensor([site.layer for site in sites for _ in range(width_at(model.checkpoint, site))])
    needed = len(cache.ids) * len(layers) * model.layerwise.dtype.itemsize
    with scratch_beside(out, state_budget(options.state_memory, model.device), needed) as work:
        resident = cache.to(model.device)
        sparse = Inputs.sparse(resident)
        f1 = sparse.f1(probe := sparse.train("Training the probe"), "test")
        values = _dense(cache, model, sites, layers, work / "dense")
        dense = Inputs.dense(resident, values, layers.to(model.device))
        dense_f1 = dense.f1(dense.train("Training the dense baseline"), "test")
        behind = _behind(resident, probe, model.tokenizer.decode)
        topics = {
            name: Topic(tokens=int(tested[n]), f1=f1[n], dense_f1=dense_f1[n], features=behind[n])
            for n, name in enumerate(cache.topics)
        }
        result = FeaturesProbeResult(macro_f1=macro(f1), dense_macro_f1=macro(dense_f1), topics=topics)
        chats = 2 * int((cache.roles == ROLES.index("text")).sum()) < int((cache.roles > 0).sum())
        manifest = ProbeManifest(trimtab_version=version("trimtab"), origin=origin, topics=cache.topics, chats=chats)
        (folder := work / "unfinished").mkdir()
        (folder / PROBE).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))
        write_tensors(vars(probe) | {"layer": cache.layer, "feature": cache.feature}, folder / PROBE_WEIGHTS)
        page = render_page("sae/templates/probe.html.jinja", title=f"Probe of {options.cache.name}", result=result)
        (folder / REPORT).write_text(page, encoding="utf-8", errors="backslashreplace")
        out = publish(folder, out)
    return result.model_copy(update={"out": str(out), "report": str(out / REPORT)})


def _labels(cache: FeatureCache, split: str) -> torch.Tensor:
    """Each topic's tokens in the split."""
    labels = cache.labels[(cache.splits == SPLITS.index(split)).repeat_interleave(cache.lengths)]
    return labels[labels >= 0].bincount(minlength=len(cache.topics))


def _dense(cache: FeatureCache, model: Model, sites: list[Site], layers: torch.Tensor, file: Path) -> torch.Tensor:
    """[tokens, inputs]: what the SAEs were given, computed again into a file."""
    shape, ends = (len(cache.ids), len(layers)), cache.lengths.cumsum(0)
    values = torch.from_file(str(file), shared=True, size=shape[0] * shape[1], dtype=model.layerwise.dtype).view(shape)
    records, done = cache.ids.split(cache.lengths.tolist()), 0
    sizes = (ends // SHARD_TOKENS[model.device.type]).unique_consecutive(return_counts=True)[1]
    for group in progress(torch.arange(len(records)).split(sizes.tolist()), "Computing the dense activations"):
        rows = [row for n in group for row in whole_rows(model.row_maker, Record("", "", CACHE), records[n].tolist())]
        values[done : (done := int(ends[group[-1]]))] = torch.cat(
            [found.cpu() for _, found in activations(model.layerwise, rows, sites)], 1
        )
    return values


def _behind(cache: FeatureCache, probe: Probe, decode: Callable[[Sequence[int]], str]) -> list[list[Behind]]:
    reader = Reader(cache.ids.cpu(), cache.lengths.cpu(), decode)

    def described(column: int) -> Behind:
        entries = torch.where(cache.col == column)[0]
        tokens = torch.searchsorted(cache.tok_ptr, entries, right=True) - 1
        own = cache.roles[tokens] > 0
        passages = reader.strongest(tokens[own].cpu(), cache.val[entries[own]].float().cpu())
        return Behind(layer=int(cache.layer[column]), feature=int(cache.feature[column]), passages=passages)

    return [
        [described(column) for column in gains.argsort(descending=True)[:FEATURES_SHOWN].tolist() if gains[column] > 0]
        for gains in contributions(cache, probe)
    ]
