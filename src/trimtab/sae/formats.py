"""Reads the SAE formats: SAELens, Gemma Scope 1 and 2, and EleutherAI's sparsify."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trimtab.errors import InputError, reason
from trimtab.evaluate.features import Reconstruction
from trimtab.models.shards import read_headers
from trimtab.sae.sae import Normalization, Sae
from trimtab.sae.sites import Kind, Site
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.terminal import note

Tensors = dict[str, torch.Tensor]
Config = dict[str, Any]

HOOKS: dict[str, Kind] = {
    **{"hook_resid_pre": "input", "hook_resid_mid": "middle", "hook_resid_post": "output", "attn.hook_z": "heads"},
    **{"hook_attn_out": "attn_out", "hook_mlp_out": "mlp_out", "": "output", "output": "output", "mlp": "mlp"},
    **{"self_attn": "attention", "attn": "attention", "self_attn.o_proj.input": "heads"},
    "post_feedforward_layernorm.output": "mlp_out",
}
SCOPE_KINDS: dict[str, Kind] = {"res": "output", "mlp": "mlp_out", "att": "heads"}
# SAELens knows from a list of its own, and not from their files, that these were trained on centred states.
CENTRED = re.compile("GPT2-Small-(SAEs-Reformatted|Feature-Splitting)|gpt2-small-mlp-out-saes", re.IGNORECASE)
NO_STEP = (None, False, True, "expected_average_only_in", "covariance_whitening")
TRANSCODER = "it is a transcoder, which predicts other activations than it reads"
LEAST_EXPLAINED = 0.4
L0_FACTOR = 3  # how far from its makers' figure L0 may be
MOST_ACTIVE = 0.1  # the share of the features that may fire, where the makers give no figure


@dataclass(frozen=True)
class SaeSpec:
    """What an SAE's config and path say. Its weights are read only when they are used."""

    site: Site
    fold: Callable[[Tensors], Tensors]  # from the file's tensors, named in lower case, to `Sae`'s
    settings: Config = field(default_factory=dict)  # the rest of `Sae`'s fields
    l0: float | None = None  # as its makers state it


def saelens(path: str, stored: Config) -> SaeSpec:
    config = {key: value for key, value in (stored | (stored.get("metadata") or {})).items() if value is not None}
    kind = "topk" if config.get("activation_fn_str") == "topk" else config.get("architecture", "standard")
    if kind not in ("standard", "jumprelu", "topk", "gated"):
        raise ValueError(f"its architecture is {kind!r}, and not standard, jumprelu, topk or gated")
    if config.get("activation_fn_str", "relu") not in ("relu", "topk") or "hook_head_index" in config:
        raise ValueError("it has an unusual activation, or reads a single head")
    site = _site(config.get("hook_name") or config["hook_point"])
    scaling = config.get("normalize_activations")
    if scaling in (True, "expected_average_only_in"):
        note(f"{path} expects its inputs scaled by a factor that its files lack; save it again from SAELens.")
    if scaling not in (*NO_STEP, *get_args(Normalization)):
        raise ValueError(f"its normalization {scaling!r} is unknown")
    k = int(config.get("k") or config["activation_fn_kwargs"]["k"]) if kind == "topk" else 0
    centres = config.get("model_from_pretrained_kwargs", {}).get("center_writing_weights") or CENTRED.search(path)

    def fold(tensors: Tensors) -> Tensors:
        if kind == "gated":  # the gate opens where the magnitude's own p passes a threshold
            growth = tensors["r_mag"].exp()
            bias = tensors["b_mag"]
            threshold = bias - tensors["b_gate"] * growth
            tensors |= {"w_enc": tensors["w_enc"] * growth, "b_enc": bias, "threshold": threshold}
        if kind == "jumprelu" and "threshold" not in tensors:
            tensors["threshold"] = tensors["log_threshold"].exp()
        if config.get("rescale_acts_by_decoder_norm"):
            norms = tensors["w_dec"].norm(dim=1)
            tensors |= {name: tensors[name] * norms for name in ("w_enc", "b_enc")}
            tensors["w_dec"] = tensors["w_dec"] / norms[:, None]
        if "scaling_factor" in tensors:
            tensors["w_dec"] = tensors["w_dec"] * tensors["scaling_factor"][:, None]
        return tensors

    settings = {
        "k": k,
        "subtracts_b_dec": bool(config.get("apply_b_dec_to_input", True)),
        "normalization": "none" if scaling in NO_STEP else scaling,
        "centres": bool(centres) and site.kind != "heads",
    }
    return SaeSpec(site, fold, settings, k or None)


def gemma_scope(path: str, config: Config) -> SaeSpec:
    """Read Gemma Scope's config (Lieberum et al., 2024). The first release has none, so its path gives the site."""
    hook = config.get("hf_hook_point_in")
    if hook:
        if config.get("hf_hook_point_out", hook) != hook:
            raise ValueError(TRANSCODER)
        site = _site(hook)
    elif found := re.search(r".*[-/](res|mlp|att)(?:id_post|n_out|_out)?(?:_all|-canonical)?/.*?layer_(\d+)", path):
        site = Site(int(found[2]), SCOPE_KINDS[found[1]])
    else:
        raise ValueError("its path does not say what it reads, as gemma-scope-2b-pt-res/layer_20/... does")
    named = re.search(r"average_l0_(\d+)", path)
    l0 = float(named[1] if named else config.get("l0") or 0)
    return SaeSpec(site, lambda tensors: tensors | {"threshold": tensors["threshold"]}, l0=l0 or None)


def sparsify(path: str, config: Config) -> SaeSpec:
    if config.get("transcode") or config.get("skip_connection"):
        raise ValueError(TRANSCODER)
    activation = config.get("activation", "topk")
    if activation not in ("topk", "groupmax"):
        raise ValueError(f"its activation {activation!r} is unknown")
    settings = {"k": int(config["k"]), "subtracts_b_dec": True, "by_slice": activation == "groupmax"}
    return SaeSpec(
        _site(Path(path).parent.name),
        lambda tensors: tensors | {"w_enc": tensors["encoder.weight"].T, "b_enc": tensors["encoder.bias"]},
        settings,
        settings["k"],
    )


# The weights' file: the config beside it, and their reader.
FORMATS = {
    "sae_weights.safetensors": ("cfg.json", saelens),
    "sae.safetensors": ("cfg.json", sparsify),
    "params.safetensors": ("config.json", gemma_scope),
    "params.npz": ("config.json", gemma_scope),
}


@dataclass(frozen=True)
class SaeFile:
    name: str
    path: Path
    spec: SaeSpec

    def load(self, device: torch.device) -> Sae:
        try:
            tensors = self.spec.fold({name.lower(): tensor.to(device).float() for name, tensor in self._read().items()})
            w_enc = tensors["w_enc"]
            b_enc = tensors["b_enc"]
            w_dec = tensors["w_dec"]
            b_dec = tensors["b_dec"]
            threshold = tensors.get("threshold", torch.zeros_like(b_enc)).clamp(min=0)
            sae = Sae(w_enc, b_enc, w_dec, b_dec, threshold, **self.spec.settings)
            inputs, features = w_enc.shape
            slices = sae.k if sae.by_slice else 1
            shapes = [tensor.shape for tensor in (b_enc, threshold, w_dec, b_dec)]
            if shapes != [(features,), (features,), (features, inputs), (inputs,)]:
                raise ValueError("its tensors' shapes disagree")
            if not 0 <= sae.k <= features or features % slices:
                raise ValueError(f"a k of {sae.k} does not suit {features} features")
            if not sum(tensor.sum() for tensor in (w_enc, b_enc, w_dec, b_dec, threshold)).isfinite():  # type: ignore[union-attr]
                raise ValueError("it holds values that are not finite")
        except (OSError, EOFError, SafetensorError, zipfile.BadZipFile, KeyError, ValueError, RuntimeError) as error:
            raise unusable(self.name, error) from None
        return sae

    def judge(self, features: int, sums: torch.Tensor) -> Reconstruction:
        """Turn `Sae.sums` into explained variance and L0, with a warning if the SAE seems to be another model's."""
        tokens, firings, error, squares = sums[:4].tolist()
        stated = self.spec.l0
        layer = self.spec.site.layer
        variance = squares - float(sums[4:].square().sum()) / max(tokens, 1)
        l0 = firings / max(tokens, 1)
        explained = 1 - error / variance if tokens > 1 and variance > 0 else None
        least, most = (stated / L0_FACTOR, stated * L0_FACTOR) if stated else (1, max(features * MOST_ACTIVE, 100))
        fit = Reconstruction(
            layer=layer, sae=self.name, features=features, explained_variance=explained, l0=l0, warning=None
        )
        if explained is not None and (explained < LEAST_EXPLAINED or not least <= l0 <= most):
            fit.warning = (
                f"The SAE of layer {layer} does not seem to match this model or this text: it explains {explained:.0%} "
                f"of the variance, with an L0 of {l0:.0f}{f' where {stated:g} is usual' if stated else ''}."
            )
        return fit

    def _read(self) -> Tensors:
        reject_lfs_pointer(self.path)
        if self.path.suffix != ".npz":
            read_headers(self.path)  # which refuses a tail of zeros
            return load_file(self.path)
        with np.load(self.path) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}


def unusable(name: str, error: Exception) -> InputError:
    why = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else reason(error)
    return InputError(f"The SAE {name} cannot be used: {why}; restore it, or name another with --sae.")


def _site(hook: str) -> Site:
    found = re.search(r"(?:blocks|layers|\bh)\.(\d+)\.?(.*)", hook)
    if not found or found[2] not in HOOKS:
        raise ValueError(f"it reads {hook!r}, which is not a layer's input, output, attention or MLP output")
    return Site(int(found[1]), HOOKS[found[2]])
