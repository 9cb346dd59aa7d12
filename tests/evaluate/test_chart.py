import math
from xml.etree import ElementTree

import pytest

from trimtab.evaluate.chart import ChartAxis, Series, line_chart
from trimtab.evaluate.report import _environment


def drawn(*series):
    macros = _environment().get_template("evaluate/templates/charts.html.jinja").module
    return ElementTree.fromstring(macros.lines(line_chart(series, "step", "loss")))


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([0, 1], [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([0.31, 0.52], [0.3, 0.35, 0.4, 0.45, 0.5, 0.55]),
        ([-3, 1200], [-500, 0, 500, 1000, 1500]),
        ([4, 4], [4, 5]),
        ([], [0, 0.2]),
    ],
)
def test_ticks_are_round_and_hold_the_values(values, ticks):
    assert ChartAxis.over(values, "", "").ticks == pytest.approx(ticks)


def test_points_land_on_the_axes_and_names_stay_text():
    svg = drawn(Series("<b>", [(0, 1), (3, math.nan), (10, 0)]), Series("one", [(5, 0.5)]), Series("none", []))
    assert svg.find("g/polyline").get("points").split() == ["60.0,10.0", "640.0,280.0"]
    assert svg.find("g/circle").attrib == {"cx": "350.0", "cy": "145.0", "r": "5"}
    assert [text.text for text in svg.findall("text")][-2:] == ["<b>", "one"]
