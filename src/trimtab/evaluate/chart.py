"""Lays out a line chart, for the macro `lines` of `templates/charts.html.jinja` to draw."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

TICKS = 5  # the most steps that an axis's values may span


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]  # those that are not finite are left out
    style: Literal["solid", "dashed", "marks"] = "solid"


class ChartAxis(NamedTuple):
    label: str
    ticks: list[float]
    format: str  # of a tick, for `str.format`

    @classmethod
    def over(cls, values: Sequence[float], label: str, format: str) -> Self:
        """Return an axis that holds the values, in steps of 1, 2 or 5 times a power of ten."""
        low = min(values, default=0)
        high = max(values, default=0)
        least = (high - low or abs(high) or 1) / TICKS
        power = 10 ** math.floor(math.log10(least))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
        first = math.floor(round(low / step, 6))
        last = math.ceil(round(high / step, 6))
        return cls(label, [step * number for number in range(first, max(last, first + 1) + 1)], format)

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class LineChart(NamedTuple):
    series: list[Series]
    x: ChartAxis
    y: ChartAxis


def line_chart(
    series: Sequence[Series], x_label: str, y_label: str, x_format: str = "{:,g}", y_format: str = "{:,g}"
) -> LineChart:
    drawn = [
        line._replace(points=[point for point in line.points if all(map(math.isfinite, point))]) for line in series
    ]
    points = [point for line in drawn for point in line.points]
    return LineChart(
        [line for line in drawn if line.points],
        ChartAxis.over([x for x, _ in points], x_label, x_format),
        ChartAxis.over([y for _, y in points], y_label, y_format),
    )
