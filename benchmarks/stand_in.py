"""Writes a GGUF's model under other presets with random matrices, in seconds. Only their speed means anything."""

import argparse
import math
from pathlib import Path

import gguf
import torch

from trimtab.engine.costs import requantized
from trimtab.engine.gguf_model import GgufModel
from trimtab.formats.gguf.header import read_gguf
from trimtab.formats.gguf.types import NATIVE
from trimtab.formats.gguf.write.encoding import encode
from trimtab.formats.gguf.write.writer import GgufWriter

POOL = 16, 2048  # Gaussian weights, whose blocks are drawn from
SPREAD = 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("presets", nargs="+", type=str.lower)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = GgufModel(read_gguf(args.file))
    real = {tensor.name: tensor.data for tensor in gguf.GGUFReader(args.file).tensors}
    for preset in args.presets:
        header = requantized(model, preset).file
        writer = GgufWriter(args.file.with_stem(f"{args.file.stem}-as-{preset}"), header)
        pools = {type: encode(type, SPREAD * torch.randn(POOL), type) for type in set(writer.types.values())}
        for name, tensor in header.tensors.items():
            block = NATIVE[tensor.type]
            pool = pools[block.type].view(torch.uint8).view(-1, block.size)
            count = math.prod(tensor.shape) // block.weights
            writer.put(
                name, torch.tensor(real[name]) if block.type == "F32" else pool[torch.randint(len(pool), (count,))]
            )


if __name__ == "__main__":
    main()
