"""Trains a TopK SAE (Gao et al., 2024, arXiv:2406.04093) on one layer's activations, and saves it for SAELens."""

import json
import math
from pathlib import Path

import torch
from torch.nn.functional import embedding, embedding_bag, normalize

from trimtab.features.cache import write_tensors
from trimtab.features.sae import Sae, largest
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
    weights = [one.requires_grad_() for one in (w_enc, b_enc, w_dec, b_dec)]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(inputs), generator=draw).split(BATCH)]
    for step, batch in enumerate(progress(batches, label)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / 10, 3 * (1 - step / len(batches)))
        with torch.enable_grad():
            x = (inputs[batch] - mean) / scale - b_dec
            with torch.no_grad():
                chosen = largest(torch.addmm(b_enc, x, w_enc.T), k)
            # Only the chosen features have a gradient, so they alone are computed again.
            values = ((embedding(chosen, w_enc) @ x[:, :, None])[:, :, 0] + b_enc[chosen]).relu()
            (embedding_bag(chosen, w_dec, per_sample_weights=values, mode="sum") - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        normalize(w_dec.detach(), dim=1, out=w_dec.detach())
    w_enc, b_enc, w_dec, b_dec = (one.detach() for one in weights)
    return Sae(w_enc.T, b_enc * scale, w_dec, mean + b_dec * scale, torch.zeros_like(b_enc), subtracts_b_dec=True, k=k)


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
