"""`trimtab features tag`."""

from collections.abc import Iterator
from itertools import groupby
from statistics import fmean

import torch

from trimtab.data.chats import text_of
from trimtab.data.files import each_record
from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.evaluate.report import render_page
from trimtab.layerwise.workspace import scratch, state_budget
from trimtab.manifests import read_manifest
from trimtab.outputs import check_free, publish_text
from trimtab.sae.cache import Records, read_tensors
from trimtab.sae.caching import SHARD_TOKENS, Encoder, with_columns
from trimtab.sae.examples import Example, Examples, in_groups
from trimtab.sae.inputs import reopen
from trimtab.sae.manifest import PROBE, PROBE_WEIGHTS, ProbeManifest
from trimtab.sae.options import FeaturesTagOptions
from trimtab.sae.probe import GATES, Probe, sparse_product
from trimtab.sae.results import FeaturesTagResult, Span, Tagged
from trimtab.terminal import counted
from trimtab.text.template import Message


def run(options: FeaturesTagOptions) -> FeaturesTagResult:
    if options.out:
        check_free(options.out)
    manifest = read_manifest(options.probe / PROBE, ProbeManifest, "trimtab features probe")
    records = list(each_record(options.data, options.field)) if options.data else [_typed(options, manifest.chats)]
    model, encoder, _ = reopen(manifest.origin, options)
    probe, columns = _load(options, manifest, encoder)
    # Tags in --data are removed, as they were in training. --text is taken as it is.
    examples = Examples(lambda: records, model.tokenizer, model.row_maker, manifest.topics if options.data else [])
    result, number = FeaturesTagResult(topics=manifest.topics, texts=[]), 0
    with scratch(state_budget(options.state_memory, model.device)):
        for group in in_groups(counted(examples, "Tagging records"), SHARD_TOKENS[model.device.type]):
            rows = Records(**with_columns(encoder.shard(group), columns, encoder.firsts[-1]))
            chances = probe.scores(sparse_product(rows, probe.weight), rows.lengths).softmax(1)
            for example, own in zip(group, chances.split(rows.lengths.tolist()), strict=True):
                result.texts += _tagged(example, own, manifest.topics, number := number + 1)
    if options.out:
        page = render_page("sae/templates/tag.html.jinja", title="Topics", result=result)
        result.report = str(publish_text(page, options.out))
    return result


def _typed(options: FeaturesTagOptions, chats: bool) -> Record:
    text = text_of(options.text, "--text")
    return Record([Message(role="user", content=text)] if chats else text, "", "--text")


def _load(options: FeaturesTagOptions, manifest: ProbeManifest, encoder: Encoder) -> tuple[Probe, torch.Tensor]:
    """The probe, and its columns among all the SAEs' features."""
    tensors, classes = read_tensors(options.probe / PROBE_WEIGHTS), len(manifest.topics) + 1
    try:
        probe = Probe(tensors["weight"].float(), tensors["bias"].float())
        saes = torch.searchsorted(torch.tensor(manifest.origin.choice.layers), tensors["layer"])
        columns = torch.arange(encoder.firsts[-1])[torch.tensor(encoder.firsts)[saes] + tensors["feature"]]
        if (probe.weight.shape, probe.bias.shape) == ((len(columns), classes + GATES), (classes + 1,)):
            return probe, columns
    except (KeyError, IndexError, RuntimeError):
        pass
    raise InputError(f"{options.probe} is damaged: its arrays disagree; restore it, or make it again.")


def _tagged(example: Example, chances: torch.Tensor, topics: list[str], record: int) -> Iterator[Tagged]:
    confidences, classes = (part.tolist() for part in chances.max(1))
    for turn in example.turns:
        spans, done = [], 0
        for label, members in groupby(turn.places, classes.__getitem__):
            tokens = list(members)
            start, end = _trimmed(turn.text, max(done, turn.places[tokens[0]].start), turn.places[tokens[-1]].stop)
            if label and start < end:
                confidence, done = fmean(confidences[token] for token in tokens), end
                spans.append(Span(start=start, end=end, topic=topics[label - 1], confidence=confidence))
        yield Tagged(record=record, role=turn.role, text=turn.text, spans=spans)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    return end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
