"""What all two-domain layers share: the split, running statistics, gates and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .functional import measure, normalize

GATE_RANGE = (0.5, 1.0)
_INPUT_RANKS = {1: (2, 3), 2: (4,), 3: (5,)}


class TwoDomainNorm(nn.Module):
    """BatchNorm for training batches that hold source samples and then target samples.

    In evaluation every sample is a target sample, and the layer is one `batch_norm` call. What
    belongs to the target has BatchNorm's names, and the source's twin of it starts with `source_`.
    A BatchNorm's state dict loads strictly, into both domains.

    A subclass overrides `mix`, `affine_for` or both. Its parameters whose names hold "gate" are
    kept within [0.5, 1].

    Args:
        num_features, eps, momentum, affine, device, dtype: as in BatchNorm.
        dims: 1, 2 or 3 to accept what BatchNorm1d, 2d or 3d does; None for any (N, C, ...).
        sync: take statistics over all processes. Does nothing outside distributed training.
        process_group: the processes for `sync`, if not all.
    """

    dims: int | None = None
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    source_running_mean: Tensor
    source_running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        dims: int | None = None,
        sync: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dims not in (None, *_INPUT_RANKS):
            raise ValueError(f"dims must be 1, 2, 3 or None, not {dims!r}")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.sync, self.process_group = affine, sync, process_group
        self.dims = dims or self.dims
        self.sources: int | None = None  # Set by `split`.

        zeros = torch.zeros(num_features, device=device, dtype=dtype)
        for name, value in ("weight", zeros + 1), ("bias", zeros.clone()):
            if affine:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value, persistent=False)
        for domain in "", "source_":
            self.register_buffer(f"{domain}running_mean", zeros.clone())
            self.register_buffer(f"{domain}running_var", zeros + 1)
        self.register_buffer("num_batches_tracked", torch.tensor(0, device=device))

    def mix(self, stats: Tensor) -> Tensor:
        """The statistics to normalize with, from the measured ones.

        Both are (2, 2, C), indexed by (mean, variance), (source, target) and channel.
        """
        return stats

    def affine_for(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        """γ and β in training, given the mixed statistics: (C,), or (2, C) for one per domain."""
        return self.weight, self.bias

    def inference_affine(self) -> tuple[Tensor, Tensor]:
        """γ and β in evaluation, (C,)."""
        return self.weight, self.bias

    def forward(self, x: Tensor) -> Tensor:
        self._check_shape(x)
        if not self.training:
            weight, bias = self.inference_affine()
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, weight, bias, eps=self.eps
            )
        self.clamp_gates()
        batch, stats, count = measure(x, self._sizes(x), self._group())
        stats = self.mix(stats)
        self._track(stats.detach(), count)
        return normalize(batch, stats, *self.affine_for(stats), self.eps)

    def clamp_gates(self) -> None:
        """Project the gates onto [0.5, 1]; done before every training pass and every save.

        The stored value is clamped, outside the graph, so a gate at a bound keeps its gradient.
        """
        for name, parameter in self._parameters.items():
            if "gate" in name and parameter is not None:
                # Through `.data`, so that a second pass before `backward` spoils no saved tensor.
                parameter.data.clamp_(*GATE_RANGE)

    def _group(self) -> "dist.ProcessGroup | None":
        if self.sync and dist.is_initialized() and dist.get_world_size(self.process_group) > 1:
            return self.process_group or dist.group.WORLD
        return None

    def _check_shape(self, x: Tensor) -> None:
        rank_fits = x.dim() in _INPUT_RANKS[self.dims] if self.dims else x.dim() >= 2
        if not rank_fits or x.shape[1] != self.num_features:
            ranks = " or ".join(map(str, _INPUT_RANKS[self.dims])) if self.dims else "2 or more"
            raise ValueError(
                f"{type(self).__name__} expects {ranks} axes with {self.num_features} channels "
                f"on the second, and got {tuple(x.shape)}"
            )

    def _sizes(self, x: Tensor) -> tuple[int, ...]:
        """How many of the batch's samples belong to each domain."""
        samples = x.shape[0]
        if self.sources is None and samples % 2:
            raise ValueError(
                f"A training batch of {samples} cannot be halved into source and target. State the "
                "split with `recipnorm.split(model, sources=n)`, or call `model.eval()` to predict."
            )
        sources = samples // 2 if self.sources is None else self.sources
        if sources > samples:
            raise ValueError(f"A batch of {samples} cannot hold {sources} source samples")
        return sources, samples - sources

    def _track(self, stats: Tensor, count: Tensor) -> None:
        """Update the running averages, with Bessel's correction as BatchNorm does."""
        self.num_batches_tracked.add_(1)
        rate: Any = self.momentum
        if rate is None:
            rate = self.num_batches_tracked.to(self.running_mean.dtype).reciprocal()
        mean, var = stats.unbind()
        var = var.addcdiv(var, count - 1)
        for source, target, values in (
            (self.source_running_mean, self.running_mean, mean),
            (self.source_running_var, self.running_var, var),
        ):
            rows = values.to(target.dtype).unbind()
            source.lerp_(rows[0], rate)
            target.lerp_(rows[-1], rate)

    def _from_batchnorm(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Complete a BatchNorm's state so that this layer evaluates as that BatchNorm does."""
        own = self.state_dict()
        gates = {name: value for name, value in own.items() if "gate" in name}
        twins = {f"source_{name}": state[name] for name in state if f"source_{name}" in own}
        count = {"num_batches_tracked": torch.zeros_like(self.num_batches_tracked)}
        return count | {name: torch.ones_like(gate) for name, gate in gates.items()} | twins | state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if "running_mean" in state and "source_running_mean" not in state:
            state_dict.update({prefix + k: v for k, v in self._from_batchnorm(state).items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.clamp_gates()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, sync={self.sync}"


@contextmanager
def split(model: nn.Module, sources: int) -> Iterator[None]:
    """Within the block, the first `sources` samples of this process's batch are the source."""
    if sources < 0:
        raise ValueError(f"sources is a number of samples, and cannot be {sources}")
    before = {m: m.sources for m in model.modules() if isinstance(m, TwoDomainNorm)}
    for layer in before:
        layer.sources = sources
    try:
        yield
    finally:
        for layer, previous in before.items():
            layer.sources = previous
