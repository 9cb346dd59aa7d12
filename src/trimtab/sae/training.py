"""Trains a TopK SAE (Gao et al., 2024, arXiv:2406.04093) on one layer's activations, and saves it for SAELens."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.functional import embedding_bag, normalize

from trimtab.errors import InputError
from trimtab.evaluate.features import Reconstruction
from trimtab.formats.safetensors.skeleton import path_of
from trimtab.layerwise.loading import Model
from trimtab.layerwise.products import linear
from trimtab.sae.cache import write_tensors
from trimtab.sae.examples import LabelledText, LabelledTexts, rows_of, users_tokens
from trimtab.sae.formats import SaeFile, saelens
from trimtab.sae.sae import Sae, topk_indices
from trimtab.sae.sites import Site, activations, width_at
from trimtab.system.progress import progress
from trimtab.system.terminal import note

EXPANSION_FACTOR = 8  # features for each input, by default
BATCH = 512
LEARNING_RATE = 2e-3
OUTLIER = 5  # times the median length. Attention sinks are far longer, and would be all that the loss sees
SAELENS_VERSION = "6.0.0"  # from which its configs have `metadata`


def sample_splits(examples: LabelledTexts, tokens: int, top_k: int) -> tuple[list[LabelledText], list[LabelledText]]:
    """Return about `tokens` tokens of the train split, and an eighth as many of the validation split."""
    train = examples.sample(tokens, "train")
    if sum(users_tokens(train)) < top_k:
        found = sum(len(example.ids) for example in train)
        raise InputError(f"Too little text: the training records have {found} tokens; add records to --data.")
    return train, examples.sample(tokens // 8 + 1, "validation")


class SaeTrainer:
    def __init__(self, model: Model, layers: Sequence[int], width: int | None, top_k: int, epochs: int) -> None:
        self.model = model
        self.sites = [Site(layer) for layer in layers]
        self.top_k = top_k
        self.epochs = epochs
        self.inputs = max(width_at(model.checkpoint, site) for site in self.sites)
        self.width = width or EXPANSION_FACTOR * self.inputs
        if top_k > self.width:
            raise InputError(f"--top-k {top_k} is more than the {self.width} features; lower it, or raise --width.")

    def disk_bytes(self, tokens: int) -> int:
        return 8 * self.inputs * (self.width * len(self.sites) + 2 * tokens)

    def run(self, train: list[LabelledText], validation: list[LabelledText], folder: Path) -> list[Reconstruction]:
        """Train each SAE that `folder` lacks. Measure all on `validation`, or if it is empty, on `train`."""
        checkpoint = self.model.checkpoint
        device = self.model.device
        fits = []
        tokens = sum(len(example.ids) for example in train)
        counted = torch.tensor(users_tokens(validation or train), device=device)
        folder.mkdir(exist_ok=True)
        note(f"Running {tokens:,} training tokens through the model")
        for number, values in activations(self.model.layerwise, rows_of(train + validation), self.sites):
            layer = self.sites[number].layer
            saved = folder / f"layer_{layer}"
            if not saved.exists():
                sae = train_sae(values[:tokens], self.width, self.top_k, self.epochs, f"Training layer {layer}'s SAE")
                module = path_of(checkpoint.skeleton, checkpoint.layers[layer])
                staged = folder.with_name("next")
                save_sae(sae, staged, checkpoint.source.public_name, layer, module)
                staged.rename(saved)
            spec = saelens(saved.name, json.loads((saved / "cfg.json").read_bytes()))
            file = SaeFile(saved.name, saved / "sae_weights.safetensors", spec)
            sae = file.load(device)
            measured = values[tokens:] if validation else values
            fits.append(file.judge(self.width, sae.sums(measured, sae.encode(measured), counted)))
            if fits[-1].warning:
                note(f"{fits[-1].warning} More text or more --epochs would help.")
        return fits


def train_sae(inputs: torch.Tensor, features: int, k: int, epochs: int, label: str) -> Sae:
    """Train an SAE on `inputs`, [tokens, width].

    Each feature starts as one token's direction, which leaves few dead even on little text.
    """
    generator = torch.Generator().manual_seed(0)
    lengths = inputs.norm(dim=1)
    inputs = inputs[lengths <= OUTLIER * lengths.median()]
    sample = inputs[torch.randint(len(inputs), (features,), generator=generator)].float()
    mean = sample.mean(0)
    scale = (sample - mean).square().mean().sqrt().clamp(min=1e-12)
    noise = torch.randn(sample.shape, generator=generator).to(inputs.device)
    w_dec = normalize((sample - mean) / scale + noise, dim=1)
    w_enc = w_dec / math.sqrt(k)
    b_enc = w_dec.new_zeros(features)
    b_dec = torch.zeros_like(mean)
    weights = [w_enc, b_enc, w_dec, b_dec]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(inputs), generator=generator).split(BATCH)]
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
    """Return the mean squared error's gradients for `w_enc`, `b_enc`, `w_dec`, and the `b_dec` taken from `x`.

    Both matrices are [features, inputs]. Only k features of a token have a gradient, which autograd would not exploit.
    """
    dense = linear(x, w_enc, b_enc)
    chosen = topk_indices(dense, k)
    values = dense.gather(1, chosen).relu()
    error = (embedding_bag(chosen, w_dec, per_sample_weights=values, mode="sum") - x) * (2 / x.numel())
    d_values = linear(error, w_dec).gather(1, chosen) * (values > 0)
    features, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(features, torch.arange(len(w_enc), device=x.device))

    def by_feature(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return embedding_bag(order // k, rows, starts, mode="sum", per_sample_weights=weights.flatten()[order])

    bias = by_feature(torch.ones_like(x[:, :1]), d_values)[:, 0]
    return by_feature(x, d_values), bias, by_feature(error, values), error.sum(0) - bias @ w_enc


def save_sae(sae: Sae, folder: Path, model: str, layer: int, module: str) -> None:
    metadata = {
        "sae_lens_version": SAELENS_VERSION,
        "model_name": model,
        "hook_name": f"blocks.{layer}.hook_resid_post",
        "hf_hook_name": module,
    }
    config = {"architecture": "topk", "k": sae.k, "d_in": sae.w_enc.shape[0], "d_sae": sae.w_enc.shape[1]}
    config |= {"dtype": "float32", "device": "cpu", "apply_b_dec_to_input": True, "normalize_activations": "none"}
    config |= {"rescale_acts_by_decoder_norm": False, "metadata": metadata}
    tensors = {"W_enc": sae.w_enc, "b_enc": sae.b_enc, "W_dec": sae.w_dec, "b_dec": sae.b_dec}
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(tensors, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(config, indent=2) + "\n")
