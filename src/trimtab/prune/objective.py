"""What repair minimises: the sum over tokens of |scale_t x error_t @ metric|^2.

The scale says how much a token matters, and the metric how much each direction of the residual stream does.
"""

from dataclasses import dataclass
from functools import cached_property

import torch

from trimtab.layerwise.chunked import ChunkedTensor

SKETCH = 128


@dataclass(frozen=True)
class Objective:
    scale: ChunkedTensor  # [tokens, 1]
    metric: torch.Tensor  # [hidden, hidden]

    @cached_property
    def sketch(self) -> torch.Tensor:
        """Return the metric in random directions, [hidden, SKETCH], which rank hyperparameters at less cost."""
        directions = torch.randn(len(self.metric), SKETCH, generator=torch.Generator().manual_seed(0))
        return self.metric @ torch.linalg.qr(directions).Q.to(self.metric.device)
