"""Keeps the usual run short. `make exhaustive` runs the cases that it leaves out."""

import pytest


def every_other(cases):
    """Mark each second case of a sweep as exhaustive."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.exhaustive] * (number % 2))
        for number, case in enumerate(cases)
    ]
