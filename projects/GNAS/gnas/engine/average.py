"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn


class WeightAverage:
    """Follows what training changes. With a decay of 0 it holds nothing and does nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        self.decay = decay
        self.live = {
            name: value
            for name, value in model.state_dict().items()
            if decay and value.is_floating_point() and name not in frozen
        }
        self.state: dict[str, Tensor] = {name: value.clone() for name, value in self.live.items()}

    def update(self, step: int) -> None:
        if self.decay:
            # A shorter memory at first, so that the initial weights are soon forgotten.
            weight = 1 - min(self.decay, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(self.state.values()), list(self.live.values()), weight)

    def load(self, state: dict[str, Tensor]) -> None:
        for name, value in self.state.items():
            value.copy_(state[name])

    def apply(self) -> None:
        """Put the average into the model."""
        for name, value in self.live.items():
            value.copy_(self.state[name])
