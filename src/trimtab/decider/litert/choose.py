"""`export --to litert --data`: requests are dealt to calibrate on, to choose on, and for the gate."""

from collections.abc import Iterator, Sequence

from trimtab.decider.decider import Decider
from trimtab.decider.device.bundle import Bundle
from trimtab.decider.device.fixtures import make_oracle, sorted_by_fit
from trimtab.decider.device.judging import judge_graphs, judge_runs
from trimtab.decider.files import set_aside, state_key
from trimtab.decider.layout import within
from trimtab.decider.litert.search import smallest_first
from trimtab.decider.litert.tflite import Stored
from trimtab.decider.parity import MOST_ERROR, MOST_MEAN_ERROR, DecisionGateResult
from trimtab.decider.schema import Request
from trimtab.decider.stock import StockBackbone

CALIBRATION_TOKENS = 16_384
HELD_SHARE, CHOOSING_SHARE = 0.2, 0.5
CHOOSING_ROWS = 96


class Search:
    def __init__(
        self,
        decider: Decider,
        backbone: StockBackbone,
        requests: Sequence[Request],
        holdout: Sequence[Request],
        longest: int,
        tokens: int | None,
    ) -> None:
        rest, held = (requests, holdout) if holdout else set_aside(requests, HELD_SHARE)
        held_keys = set(map(state_key, held))
        fit, choosing = set_aside([one for one in rest if state_key(one) not in held_keys], CHOOSING_SHARE)
        self._rows = within(sorted_by_fit(decider.layout.all_rows(fit), longest)[0], tokens or CALIBRATION_TOKENS)
        self._decider, self._backbone = decider, backbone
        self.tokens = sum(len(row.ids) for row in self._rows)
        self._gating, self._choosing = (make_oracle(decider, part, longest) for part in (held, choosing))

    def recipes(self) -> Iterator[dict[str, Stored]]:
        """The least sure rows are chosen on: rounding moves their probabilities most."""
        oracle, backbone = self._choosing, self._backbone
        unsure = sorted(oracle.rows[:-1], key=lambda row: max(oracle.probabilities[row.key]))[:CHOOSING_ROWS]

        def error() -> float:
            found = judge_runs(oracle, {"": self._decider.outcomes(unsure, "Trying a size")})
            mean = found.mean_error * len(unsure) / (len(oracle.rows) - 1)  # the surer rows add little
            return max(found.max_error / MOST_ERROR, mean / MOST_MEAN_ERROR)

        return smallest_first(backbone.decoder, backbone.forward, self._decider.head, self._rows, error)

    def judge(self, bundle: Bundle) -> DecisionGateResult:
        return judge_graphs(self._gating, bundle.host, bundle.head)
