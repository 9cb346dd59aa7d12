"""How much of each layer's estimated loss lasts in a finished file of a dense model. Prints JSON lines.

    python benchmarks/shares.py MODEL 125MB --calibration data/gsm8k-calibration.jsonl \\
        --heldout data/gsm8k-heldout.jsonl --work FOLDER

The KL is about quadratic in the rounding errors. So a matrix's share of it is half the product of its error and the
KL's gradient, which is taken in the file's model on held-out text. `lasting` is that share over an estimate that leaves
later layers out, and `assumed` is what the allocator takes it to be, but for a common factor.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from quantize import add_flags
from referee import Checkpoint, first_sequences, load_tokenizer
from runs import report

import trimtab
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.formats.gguf.convert.restoring import decoded
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.names import split_name
from trimtab.formats.gguf.write.writer import GgufWriter
from trimtab.layerwise.loading import open_model
from trimtab.pipeline.targets import gguf
from trimtab.pipeline.targets.quantizing_writer import QuantizingWriter
from trimtab.quantize.allocation import ERRORS
from trimtab.quantize.sensitivity import lasting_share
from trimtab.training.student import Student, _pieces, _whole

PARTS = 6  # of the model's depth
SCORED_TOKENS = 6000


def export(args, out):
    """Return the layers' matrices as they were just before rounding, and the allocator's costs."""
    unrounded = {}
    store = QuantizingWriter._store

    def keeping(writer, tensors, *rest):
        unrounded.update({name: matrix.half() for name, [matrix] in tensors.items() if name.startswith("blk.")})
        return store(writer, tensors, *rest)

    options = {"model": args.model, "size": args.size, "data": args.calibration, "tokens": args.tokens, "out": out}
    with (
        mock.patch.object(QuantizingWriter, "_store", keeping),
        mock.patch.object(gguf, "allocate", wraps=gguf.allocate) as allocate,
    ):
        trimtab.export(trimtab.ExportOptions(**options, task="none", force=True))
    return unrounded, allocate.call_args.args[1]


def measure_shares(args, conversion, file, unrounded):
    """Return each layer's share of the KL."""
    student = Student(conversion, GgufWriter.reopen(file.path), torch.device("cpu"), torch.float32)
    student.model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
    shares = Counter()

    def error_of(piece):
        return conversion.converter.transformers_values(
            piece, decoded(file.tensors[piece.name]) - unrounded[piece.name]
        )

    def watch(layer, error, module, inputs, outputs):
        effect = inputs[0].detach() @ error.T
        outputs.register_hook(lambda gradient: shares.update({layer: float((gradient * effect).sum()) / 2}))

    for path, pieces in _pieces(conversion).items():
        if pieces[0].name in unrounded:
            hook = partial(watch, split_name(pieces[0].name).layer, _whole(pieces, error_of, torch.float32))
            student.model.get_submodule(path.removesuffix(".weight")).register_forward_hook(hook)

    original = Checkpoint(args.model)
    tokens = 0
    for sequence in first_sequences(args.heldout[0], load_tokenizer(args.model), SCORED_TOKENS):
        wanted = original.log_probs(sequence).exp()
        [logits] = student.model(torch.tensor([sequence.ids[:-1]]), use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[sequence.context - 1 :], wanted, reduction="sum").backward()
        tokens += len(wanted)
    return {layer: share / tokens for layer, share in shares.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("size")
    add_flags(parser)
    args = parser.parse_args()
    checkpoint = open_model(args.model, "cpu").checkpoint
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        unrounded, costs = export(args, Path(folder, "model.gguf"))
        file = read_gguf(Path(folder, "model.gguf"))
        shares = measure_shares(args, Conversion(checkpoint), file, unrounded)

    depth = len(checkpoint.layers)
    for part in torch.arange(depth).tensor_split(PARTS):
        assumed = {layer: lasting_share(checkpoint, depth - 1 - layer) for layer in part.tolist()}
        estimates = Counter()
        for name in unrounded:
            layer = split_name(name).layer
            estimates[layer] += costs[name] * ERRORS[file.tensors[name].type]
        plain = sum(estimates[layer] / share for layer, share in assumed.items())
        report(
            layers=list(assumed),
            lasting=sum(shares[layer] for layer in assumed) / plain,
            assumed=sum(estimates[layer] for layer in assumed) / plain,
        )


if __name__ == "__main__":
    main()
