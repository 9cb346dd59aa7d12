"""Explained variance and L0, which show whether an SAE and a model belong together."""

import torch

from trimtab.evaluate.features import Fit
from trimtab.sae.formats import SaeFile
from trimtab.sae.sae import Fired, Sae

LEAST_EXPLAINED = 0.4
L0_FACTOR = 3  # how far from its makers' figure L0 may be
MOST_ACTIVE = 0.1  # of the features, where the makers give no figure


def fit_sums(sae: Sae, inputs: torch.Tensor, fired: Fired, counted: torch.Tensor) -> torch.Tensor:
    """Sums over the `counted` tokens, which can be added to those over other text."""
    x = inputs[counted].float()
    x = x - x.mean(1, keepdim=True) if sae.centres else x
    terms = counted, counted[fired.token], sae.errors(inputs, fired)[counted], x.square().sum(1)
    return torch.cat([torch.stack([term.sum(dtype=torch.float64) for term in terms]), x.sum(0).double()]).cpu()


def judge(file: SaeFile, features: int, sums: torch.Tensor) -> Fit:
    (tokens, firings, error, squares), stated = sums[:4].tolist(), file.layout.l0
    variance, l0 = squares - float(sums[4:].square().sum()) / max(tokens, 1), firings / max(tokens, 1)
    explained = 1 - error / variance if tokens > 1 and variance > 0 else None
    usual = stated / L0_FACTOR <= l0 <= stated * L0_FACTOR if stated else 1 <= l0 <= max(features * MOST_ACTIVE, 100)
    warning = None
    if explained is not None and (explained < LEAST_EXPLAINED or not usual):
        warning = (
            f"The SAE of layer {file.layout.site.layer} does not seem to match this model or this text: it explains "
            f"{explained:.0%} of the variance, with an L0 of {l0:.0f}{f' where {stated:g} is usual' if stated else ''}."
        )
    return Fit(
        layer=file.layout.site.layer,
        sae=file.name,
        features=features,
        explained_variance=explained,
        l0=l0,
        warning=warning,
    )
