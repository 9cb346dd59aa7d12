"""Keeps the usual run short. `make exhaustive` runs the cases that it leaves out."""

import pytest

# Each of these families is much like one that the usual run has.
NEAR_KIN = [
    *("llama-biased", "mistral", "qwen2", "qwen3", "gemma2", "smollm3", "mistral3", "granitemoehybrid", "lfm2"),
    *("nemotron_h", "gemma4_unified", "granite", "qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe", "qwen3_5"),
    *("deepseek_v2-grouped", "glm4_moe", "minimax_m2", "ernie4_5_moe", "qwen3_vl_moe"),
]


def sweep(cases, exhaustive):
    """Return the cases, of which those that have a name in `exhaustive` are left to `make exhaustive`."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    unknown = set(exhaustive) - {value for case in cases for value in case if isinstance(value, str)}
    assert not unknown, f"No case is named {unknown}"
    return [
        pytest.param(*case, marks=[pytest.mark.exhaustive] if any(name in case for name in exhaustive) else [])
        for case in cases
    ]
