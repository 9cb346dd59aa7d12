"""What repair minimises: the sum over tokens of |scale_t x error_t @ metric|^2.

The scale says how much a token matters, and the metric how much each direction of the residual stream does.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from trimtab.corpus.rows import Row

PROMPT_WEIGHT = 0.5  # a prompt's tokens matter only through the keys and values that they leave
SKETCH = 128


@dataclass(frozen=True)
class Objective:
    scale: torch.Tensor  # [tokens, 1]
    fitted: int  # the tokens before this one are fitted on, and the rest choose settings
    metric: torch.Tensor  # [hidden, hidden]

    @cached_property
    def sketch(self) -> torch.Tensor:
        """The metric in a few random directions: enough to rank settings, at a fraction of the cost."""
        directions = torch.randn(len(self.metric), SKETCH, generator=torch.Generator().manual_seed(0))
        return self.metric @ torch.linalg.qr(directions).Q.to(self.metric.device)


def token_weights(rows: Sequence[Row], device: torch.device) -> torch.Tensor:
    """[tokens]. An opening that n rows share, such as a system prompt, counts sqrt(n) times instead of n."""
    openings = [key for row in rows for key in accumulate(row.ids, lambda key, token: hash((key, token)))]
    repeats = Counter(openings)
    roles = [1.0 if flag else PROMPT_WEIGHT for row in rows for flag in row.predicting]
    return torch.tensor([role / repeats[key] ** 0.5 for role, key in zip(roles, openings, strict=True)], device=device)


def relative_weights(weights: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Weights that make errors relative to the state's size, as the next norm will.

    A few tokens' states grow a hundredfold in one layer. Dividing by both the size before and the size after
    keeps them from ruling a fit, while what produces them still counts for enough to survive the cut.
    """
    sizes = before.float().norm(dim=-1) * after.float().norm(dim=-1)
    return weights / sizes.clamp(min=float(sizes.median()) * 1e-3 + 1e-20)
