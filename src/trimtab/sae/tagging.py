"""Runs a stored probe on new text, and turns its tokens' topics into spans of characters."""

from collections.abc import Iterator
from itertools import count, groupby
from pathlib import Path
from statistics import fmean

import torch

from trimtab.data.chats import text_of
from trimtab.data.files import DataFormat, each_record
from trimtab.data.records import Record
from trimtab.errors import InputError
from trimtab.sae.cache import Records, read_tensors
from trimtab.sae.caching import SHARD_TOKENS, Encoder, with_columns
from trimtab.sae.examples import LabelledText, LabelledTexts, in_groups
from trimtab.sae.manifest import PROBE_WEIGHTS, ProbeManifest
from trimtab.sae.probe import GATES, Probe, sparse_product
from trimtab.sae.results import Span, Tagged
from trimtab.system.progress import counted
from trimtab.text.template import Message


def read_records(text: str | None, data: list[str], data_format: DataFormat, as_chat: bool) -> list[Record]:
    """Return the records in `data`, or without any, one that holds `text`."""
    if data:
        return list(each_record(data, data_format))
    text = text_of(text, "--text")
    return [Record([Message(role="user", content=text)] if as_chat else text, "", "--text")]


def tag(
    examples: LabelledTexts, encoder: Encoder, probe: Probe, columns: torch.Tensor, topics: list[str]
) -> list[Tagged]:
    """Return each text or turn with its spans. Records are numbered from 1."""
    texts = list[Tagged]()
    numbers = count(1)
    for group in in_groups(counted(examples, "Tagging records"), SHARD_TOKENS[encoder.layerwise.device.type]):
        rows = Records(**with_columns(encoder.shard(group), columns, encoder.offsets[-1]))
        probabilities = probe.scores(sparse_product(rows, probe.weight), rows.lengths).softmax(1)
        for example, own in zip(group, probabilities.split(rows.lengths.tolist()), strict=True):
            texts += _tagged(example, own, topics, next(numbers))
    return texts


def load_probe(folder: Path, manifest: ProbeManifest, encoder: Encoder) -> tuple[Probe, torch.Tensor]:
    """Return the probe, and the places of its columns among all the SAEs' features."""
    tensors = read_tensors(folder / PROBE_WEIGHTS)
    classes = len(manifest.topics) + 1
    try:
        probe = Probe(tensors["weight"].float(), tensors["bias"].float())
        saes = torch.searchsorted(torch.tensor(manifest.origin.choice.layers), tensors["layer"])
        columns = torch.arange(encoder.offsets[-1])[torch.tensor(encoder.offsets)[saes] + tensors["feature"]]
        if (probe.weight.shape, probe.bias.shape) == ((len(columns), classes + GATES), (classes + 1,)):
            return probe, columns
    except (KeyError, IndexError, RuntimeError):
        pass
    raise InputError(f"{folder} is damaged: its arrays disagree; restore it, or make it again.")


def _tagged(example: LabelledText, probabilities: torch.Tensor, topics: list[str], record: int) -> Iterator[Tagged]:
    confidences, classes = (part.tolist() for part in probabilities.max(1))
    for turn in example.turns:
        spans = []
        done = 0
        for label, members in groupby(turn.places, classes.__getitem__):
            tokens = list(members)
            start, end = _trimmed(turn.text, max(done, turn.places[tokens[0]].start), turn.places[tokens[-1]].stop)
            if label and start < end:
                confidence = fmean(confidences[token] for token in tokens)
                done = end
                spans.append(Span(start=start, end=end, topic=topics[label - 1], confidence=confidence))
        yield Tagged(record=record, role=turn.role, text=turn.text, spans=spans)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    return end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
