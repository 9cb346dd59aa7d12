"""Renders every config that was tried as one HTML page."""

import math
from collections.abc import Sequence

from trimtab.engine.lossy_config import LayerWork, TuningTrial
from trimtab.evaluate.report import render_page

DECADES = 3  # of KL that the chart shows at least


def render_tuning(
    name: str,
    summary: str,
    max_kl: float,
    trials: Sequence[TuningTrial],
    chosen: TuningTrial | None,
    layers: Sequence[LayerWork],
) -> str:
    drawn = [trial for trial in trials if math.isfinite(trial.kl)]
    losses = [max_kl, *(trial.kl for trial in drawn)]
    speeds = [1, *(trial.speedup for trial in drawn)]
    right = math.floor(math.log10(max(losses))) + 1
    left = min(right - DECADES, math.floor(math.log10(max_kl)))
    bottom = math.ceil(20 * min(speeds)) - 1
    top = math.floor(20 * max(speeds)) + 1
    return render_page(
        "engine/tuning/templates/tuning.html.jinja",
        title=f"Tuning {name}",
        summary=summary,
        max_kl=max_kl,
        trials=trials,
        drawn=drawn,
        chosen=chosen,
        layers=layers,
        kl_ticks=[10.0**power for power in range(left, right + 1)],
        speed_ticks=[step / 20 for step in range(bottom, top + 1, 1 + (top - bottom) // 12)],
        x=lambda kl: round(55 + 620 * (math.log10(max(kl, 10.0**left)) - left) / (right - left), 1),
        y=lambda speedup: round(340 - 330 * (20 * speedup - bottom) / (top - bottom), 1),
    )
