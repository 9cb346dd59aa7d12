"""Shrink an open LLM to your own work, and measure what it kept.

The names in `__all__` are the public interface. The functions import torch only when they are called.
"""

from trimtab.commands.options import GateOptions, ObserveOptions, ShrinkOptions
from trimtab.commands.results import CutResult, ObserveResult, PlanResult, ShrinkResult
from trimtab.errors import InputError
from trimtab.parity.verdict import GateResult

__all__ = [
    "CutResult",
    "GateOptions",
    "GateResult",
    "InputError",
    "ObserveOptions",
    "ObserveResult",
    "PlanResult",
    "ShrinkOptions",
    "ShrinkResult",
    "gate",
    "observe",
    "shrink",
]


def shrink(options: ShrinkOptions) -> ShrinkResult | CutResult | PlanResult:
    """Cut a model, repair it, measure it on held-out records, and publish it unless the gate fails.

    A dry run stops at the plan, and returns a `PlanResult`, as does every rank of a `torchrun` but the first. A cut
    with no data has no gate, and returns a `CutResult`.
    """
    from trimtab.commands.shrink import run

    return run(options)


def observe(options: ObserveOptions) -> ObserveResult:
    """Record what a model's experts, neurons and layers do on the data, for `shrink` to reuse."""
    from trimtab.commands.observe import run

    return run(options)


def gate(options: GateOptions) -> GateResult:
    """Measure how far the candidate is from the original, on records that it was not calibrated on."""
    from trimtab.commands.gate import run

    return run(options)
