"""Trains a TopK SAE (Gao et al., 2024, arXiv:2406.04093) on one layer's activations, and saves it for SAELens."""

import json
import math
from pathlib import Path

import torch
from torch.nn.functional import embedding_bag, normalize

from trimtab.layerwise.devices import linear
from trimtab.sae.cache import write_tensors
from trimtab.sae.sae import Sae, largest
from trimtab.terminal import progress

BATCH = 512
LEARNING_RATE = 2e-3
OUTLIER = 5  # times the median length. Attention sinks are far longer, and would be all that the loss sees
SAELENS_VERSION = "6.0.0"  # from which its configs have `metadata`


def train_sae(inputs: torch.Tensor, features: int, k: int, epochs: int, label: str) -> Sae:
    """Each feature starts as one token's direction, which leaves few dead even on little text."""
    draw, lengths = torch.Generator().manual_seed(0), inputs.norm(dim=1)
    inputs = inputs[lengths <= OUTLIER * lengths.median()]
    sample = inputs[torch.randint(len(inputs), (features,), generator=draw)].float()
    mean = sample.mean(0)
    scale = (sample - mean).square().mean().sqrt().clamp(min=1e-12)
    noise = torch.randn(sample.shape, generator=draw).to(inputs.device)
    w_dec = normalize((sample - mean) / scale + noise, dim=1)
    w_enc, b_enc, b_dec = w_dec / math.sqrt(k), w_dec.new_zeros(features), torch.zeros_like(mean)
    weights = [w_enc, b_enc, w_dec, b_dec]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(inputs), generator=draw).split(BATCH)]
    for step, batch in enumerate(progress(batches, label)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / 10, 3 * (1 - step / len(batches)))
        x = (inputs[batch] - mean) / scale - b_dec
        for weight, gradient in zip(weights, gradients(x, w_enc, b_enc, w_dec, k), strict=True):
            weight.grad = gradient
        optimizer.step()
        normalize(w_dec, dim=1, out=w_dec)
    return Sae(w_enc.T, b_enc * scale, w_dec, mean + b_dec * scale, torch.zeros_like(b_enc), subtracts_b_dec=True, k=k)


def gradients(
    x: torch.Tensor, w_enc: torch.Tensor, b_enc: torch.Tensor, w_dec: torch.Tensor, k: int
) -> tuple[torch.Tensor, ...]:
    """Of the mean squared error, for those three and the `b_dec` that was taken from x. Matrices are by feature.

    Only k features of a token have a gradient, which autograd would not exploit.
    """
    dense = linear(x, w_enc, b_enc)
    chosen = largest(dense, k)
    values = dense.gather(1, chosen).relu()
    error = (embedding_bag(chosen, w_dec, per_sample_weights=values, mode="sum") - x) * (2 / x.numel())
    pull = linear(error, w_dec).gather(1, chosen) * (values > 0)
    features, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(features, torch.arange(len(w_enc), device=x.device))

    def by_feature(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return embedding_bag(order // k, rows, starts, mode="sum", per_sample_weights=weights.flatten()[order])

    bias = by_feature(torch.ones_like(x[:, :1]), pull)[:, 0]
    return by_feature(x, pull), bias, by_feature(error, values), error.sum(0) - bias @ w_enc


def save_sae(sae: Sae, folder: Path, model: str, layer: int, module: str) -> None:
    config = {
        **{"architecture": "topk", "k": sae.k, "d_in": sae.w_enc.shape[0], "d_sae": sae.w_enc.shape[1]},
        **{"dtype": "float32", "device": "cpu", "apply_b_dec_to_input": True, "normalize_activations": "none"},
        "rescale_acts_by_decoder_norm": False,
        "metadata": {
            "sae_lens_version": SAELENS_VERSION,
            "model_name": model,
            "hook_name": f"blocks.{layer}.hook_resid_post",
            "hf_hook_name": module,
        },
    }
    tensors = {"W_enc": sae.w_enc, "b_enc": sae.b_enc, "W_dec": sae.w_dec, "b_dec": sae.b_dec}
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(tensors, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(config, indent=2) + "\n")
