"""The losses. f is the bottleneck feature, p the softmax, H its entropy and K the classes.

A discriminator D labels the source 1 and the target 0, and its gradient reaches f reversed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..reversal import reverse
from .classifier import FEATURES, linear
from .settings import Recipe

Losses = dict[str, Tensor]
_ABSENT = -1e4  # A logit that a softmax ignores. With −∞, p log p would be NaN.


class Outputs(NamedTuple):
    """What the classifier made of a batch: the source's rows, and then the target's.

    Attributes:
        features: (N, 256).
        logits: (N, K).
        labels: of the source's rows only.
        strength: of the gradient's reversal.
    """

    features: Tensor
    logits: Tensor
    labels: Tensor
    strength: float


class SourceOnly(nn.Module):
    """L = mean_s CE. Every other method starts from this."""

    balanced = False  # whether every source class is drawn equally often

    def __init__(self, classes: int, recipe: Recipe) -> None:
        super().__init__()

    def added_sources(self, step: int) -> int:
        """How many source images this step needs beyond the batch size."""
        return 0

    def before_step(self, step: int, target_probabilities: Callable[[], Tensor]) -> None:
        """A chance to look at the predictions for the whole target."""

    def forward(self, out: Outputs) -> Losses:
        return {"classes": _cross_entropy(out).mean()}


class DANN(SourceOnly):
    """L = mean_s CE + mean BCE(D(f), domain) (Ganin et al. 2016)."""

    def __init__(self, classes: int, recipe: Recipe) -> None:
        super().__init__(classes, recipe)
        self.discriminator = MLP(FEATURES, 1)

    def forward(self, out: Outputs) -> Losses:
        errors = _domain_errors(self.discriminator, out.features, len(out.labels), out.strength)
        return super().forward(out) | {"domain": errors.mean()}


class CDAN(SourceOnly):
    """CDAN+E (Long et al. 2018): D sees p ⊗ f with p detached, and sure samples count for more.

    L = mean_s CE + ½ Σ_domains Σ w BCE(D(p ⊗ f), domain) / Σ w, where w = 1 + e^(−H(p)).
    """

    def __init__(self, classes: int, recipe: Recipe) -> None:
        super().__init__(classes, recipe)
        self.discriminator = MLP(classes * FEATURES, 1)

    def forward(self, out: Outputs) -> Losses:
        n = len(out.labels)
        joint = out.logits.detach().softmax(1)[:, :, None] * out.features[:, None, :]
        errors = _domain_errors(self.discriminator, joint.flatten(1), n, out.strength)
        return super().forward(out) | {"domain": _mean_of_sides(errors, _certainty(out), n)}


class ETN(SourceOnly):
    """For a target with fewer classes (Cao et al. 2019): source images unlike it count for less.

    A second network maps the detached f to u, with q_k = e^(u_k) / (K + Σ e^u) and d = Σ q_k.
    A source image's weight w is 1 − d over its mean in the batch, detached::

        L = mean_s w CE + mean_s w BCE(D, 1) + mean_t BCE(D, 0) + 0.2 mean_t H(p)
            + 10 (mean_s BCE(d, 1) + mean_t BCE(d, 0)) + mean_s Σ_k BCE(q_k, onehot_k)
    """

    balanced = True

    def __init__(self, classes: int, recipe: Recipe) -> None:
        super().__init__(classes, recipe)
        self.discriminator, self.auxiliary = MLP(FEATURES, 1), MLP(FEATURES, classes)

    def forward(self, out: Outputs) -> Losses:
        n, classes = len(out.labels), out.logits.shape[1]
        # d and q are kept as logits, because 1 − d rounds to 0 for a sure source image.
        u = self.auxiliary(out.features.detach()) - math.log(classes)
        d = u.logsumexp(1)
        own = torch.eye(classes, dtype=torch.bool, device=u.device)
        q = u[:n] - u[:n, None].masked_fill(own, 0).logsumexp(2)
        w = n * F.logsigmoid(-d[:n].detach()).softmax(0)
        errors = _domain_errors(self.discriminator, out.features, n, out.strength)
        onehot = own[out.labels].to(q.dtype)
        return {
            "classes": (w * _cross_entropy(out)).mean(),
            "domain": (w * errors[:n]).mean() + errors[n:].mean(),
            "entropy": 0.2 * _entropy(out.logits[n:]).mean(),
            "auxiliary domain": 10 * (F.softplus(-d[:n]).mean() + F.softplus(d[n:]).mean()),
            "auxiliary classes": F.binary_cross_entropy_with_logits(q, onehot) * classes,
        }


class BA3US(SourceOnly):
    """For a target with fewer classes (Liang et al. 2020): source images fill in the missing ones.

    Each of ten rounds sets the class weights c to the target's mean p, and adds fewer source images
    that D is told are the target's. With ⟨x⟩_w = Σ w x / Σ w and r_j = p_j / (1 − p_y)::

        L = ⟨CE⟩_(c_y) + ½ Σ_sides ⟨BCE(D, side)⟩_w + 0.1 mean_t H(p)
            + β ⟨Σ_(j≠y) r_j log r_j / log(K − 1)⟩_(c_y (1 − p_y), detached)

    where w = 1 + e^(−H(p)), times c_y for the source's and the added images.
    """

    ROUNDS = 10
    class_weights: Tensor

    def __init__(self, classes: int, recipe: Recipe) -> None:
        super().__init__(classes, recipe)
        self.discriminator, self.recipe = MLP(FEATURES, 1), recipe
        self.register_buffer("class_weights", torch.full((classes,), 1 / classes))

    def added_sources(self, step: int) -> int:
        return self.recipe.batch_size // 4 * (self.ROUNDS - self._round(step)) // self.ROUNDS

    def before_step(self, step: int, target_probabilities: Callable[[], Tensor]) -> None:
        if step and self._round(step) != self._round(step - 1):
            self.class_weights.copy_(target_probabilities().mean(0))

    def _round(self, step: int) -> int:
        return step * self.ROUNDS // self.recipe.steps

    def forward(self, out: Outputs) -> Losses:
        n, labelled, classes = self.recipe.batch_size, len(out.labels), out.logits.shape[1]
        c = self.class_weights[out.labels]
        w = _certainty(out) * F.pad(c, (0, len(out.logits) - labelled), value=1)
        errors = _domain_errors(self.discriminator, out.features, n, out.strength)
        cross_entropy = _cross_entropy(out)[:n]
        wrong = out.logits[:n].scatter(1, out.labels[:n, None], _ABSENT)
        flatness = _entropy(wrong) / math.log(max(classes - 1, 2))
        doubt = -torch.expm1(-cross_entropy.detach())  # 1 − p_y
        return {
            "classes": _weighted_mean(cross_entropy, c[:n]),
            "domain": _mean_of_sides(errors, w, n),
            "entropy": 0.1 * _entropy(out.logits[labelled:]).mean(),
            "complement": -self.recipe.complement_weight * _weighted_mean(flatness, c[:n] * doubt),
        }


METHODS: dict[str, type[SourceOnly]] = {
    "source-only": SourceOnly,
    "dann": DANN,
    "cdan": CDAN,
    "etn": ETN,
    "ba3us": BA3US,
}


class MLP(nn.Sequential):
    """Two hidden layers of 1024. Its logits leave autocast, so that the losses are float32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(
            *(linear(inputs, 1024), nn.ReLU(), nn.Dropout(0.5)),
            *(linear(1024, 1024), nn.ReLU(), nn.Dropout(0.5)),
            linear(1024, outputs),
        )

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(input.dtype)


def _cross_entropy(out: Outputs) -> Tensor:
    return F.cross_entropy(out.logits[: len(out.labels)], out.labels, reduction="none")


def _entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def _certainty(out: Outputs) -> Tensor:
    """1 + e^(−H(p)), with the gradient reversed."""
    return 1 + torch.exp(-reverse(_entropy(out.logits), out.strength))


def _domain_errors(discriminator: MLP, x: Tensor, sources: int, strength: float) -> Tensor:
    """Each row's BCE, where the first `sources` rows are labelled 1."""
    logits = discriminator(reverse(x, strength)).squeeze(1)
    return F.softplus(torch.cat([-logits[:sources], logits[sources:]]))


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The divisor is detached. It is 0 where a whole batch is sure, or of weightless classes."""
    return (weights * values).sum() / weights.sum().detach().clamp_min(1e-12)


def _mean_of_sides(errors: Tensor, weights: Tensor, sources: int) -> Tensor:
    source = _weighted_mean(errors[:sources], weights[:sources])
    return (source + _weighted_mean(errors[sources:], weights[sources:])) / 2
