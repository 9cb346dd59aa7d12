"""Times GPTQ with its inner loop in C, over the same in torch, on one random matrix of each type. Prints JSON lines."""

import argparse
import time
from unittest import mock

import torch
from runs import report

from trimtab.quantize import gptq, sub_blocks
from trimtab.quantize.block_types import BLOCK_TYPES


def timed(weights, block_type, hessian):
    started = time.process_time()
    errors = gptq.quantize(weights, block_type, hessian).decode() - weights
    return time.process_time() - started, float((errors @ hessian * errors).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--inputs", type=int, default=1024)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    weights = 0.02 * torch.randn(1, args.rows, args.inputs)
    inputs = torch.randn(2 * args.inputs, args.inputs) * torch.rand(args.inputs)
    hessian = (inputs.T @ inputs + 10 * torch.eye(args.inputs))[None]
    for name, block_type in BLOCK_TYPES.items():
        seconds, loss = timed(weights, block_type, hessian)
        with mock.patch.object(gptq, "backend", return_value=sub_blocks):
            torch_seconds, torch_loss = timed(weights, block_type, hessian)
        nanoseconds = round(1e9 * seconds / weights.numel(), 1)
        report(type=name, ns_per_weight=nanoseconds, time=round(seconds / torch_seconds, 2), loss=loss / torch_loss)


if __name__ == "__main__":
    main()
