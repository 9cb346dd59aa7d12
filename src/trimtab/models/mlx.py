"""Knows MLX's models and adapters, which look like transformers' own, and says what to use in their place."""

from collections.abc import Mapping
from typing import Any

from trimtab.errors import InputError
from trimtab.models.shards import Header

USE_THE_ORIGINAL = "name the model that it was converted from"


def reject_mlx_config(name: str, config: Mapping[str, Any]) -> None:
    settings = config.get("quantization")
    if isinstance(settings, dict) and "bits" in settings:
        raise InputError(
            f"{name} is quantized to {settings['bits']} bits by MLX; {USE_THE_ORIGINAL}, "
            "or if there is none, run `mlx_lm.convert --dequantize`."
        )


def reject_mlx_layout(name: str, headers: Mapping[str, Header]) -> None:
    """MLX swaps a convolution's last two axes. In Qwen3.5 it adds 1 to the norms too, which no shape shows."""
    for tensor, header in headers.items():
        if tensor.endswith(("conv1d.weight", ".conv.weight")) and header.shape[2:] == (1,) and header.shape[1] > 1:
            raise InputError(f"{name} is in MLX's layout ({tensor} is {list(header.shape)}); {USE_THE_ORIGINAL}.")


def reject_mlx_adapter(name: str, settings: Mapping[str, Any]) -> None:
    if settings.keys() & {"fine_tune_type", "lora_parameters"}:
        raise InputError(
            f"{name} is an adapter of MLX's; merge it with `mlx_lm.fuse --dequantize`, and name that model."
        )
