"""Observations with the keys and types that REAP saves, and random values."""

import torch

MEANS = ("reap", "ean_mean", "max_activations")
SUMS = ("ean_sum", "weighted_ean_sum", "weighted_expert_frequency_sum")


def observations(layers=range(6), experts=8):
    torch.manual_seed(1)
    return {
        layer: {key: torch.rand(experts) for key in MEANS}
        | {key: torch.rand(experts, dtype=torch.float64) for key in SUMS}
        | {"expert_frequency": torch.randint(3, (experts,)), "total_tokens": torch.tensor(999)}
        | {"routed_characteristic_activation": torch.randn(experts, 32)}
        for layer in layers
    }
