"""The paper's analyses of a trained network. They read target labels, and choose nothing."""

from bisect import bisect_left
from collections import defaultdict
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from ..base import TwoDomainNorm
from .classifier import Classifier
from .trainer import Trainer

SAMPLE = 500  # images of each domain, at most
FOLDS = 5


class Sample(NamedTuple):
    """Bottleneck features of equally many source and target images, (2n, 256), and their labels."""

    features: np.ndarray
    labels: np.ndarray | None

    @property
    def domains(self) -> np.ndarray:
        """0 for the source's rows and 1 for the target's."""
        return np.arange(2).repeat(len(self.features) // 2)


def draw_sample(trainer: Trainer) -> Sample:
    """The same images for every method and seed, each seen with its own domain's statistics."""
    _, source, target = trainer.task
    rng, size = np.random.default_rng(0), min(SAMPLE, len(source.paths), len(target.paths))
    sources, targets = (rng.permutation(len(side.paths))[:size] for side in (source, target))
    with trainer.learner.autocast():
        crops = trainer.pictures.centre_crops([source.paths[i] for i in sources])
        features, _ = for_source(trainer.learner.model).infer(crops)
    seen, _ = trainer.on_target()
    labels = None
    if target.labels:
        labels = np.concatenate([np.take(source.labels, sources), np.take(target.labels, targets)])
    return Sample(np.concatenate([features.numpy(), seen.numpy()[targets]]), labels)


def for_source(model: Classifier) -> Classifier:
    """A copy that evaluates with the source's statistics, and under DSBN its γ and β."""
    state, copy = model.state_dict(), deepcopy(model)
    twins = {name: name.replace(".source_", ".") for name in state if ".source_" in name}
    twins |= {twin: name for name, twin in twins.items()}
    copy.load_state_dict({twins.get(name, name): value for name, value in state.items()})
    return copy


def a_distance(sample: Sample) -> float | None:
    """2 (1 − 2ε), where ε is the error in telling the domains apart: from 0 for alike, to 2."""
    if len(sample.features) < 2 * FOLDS:
        return None
    return max(0.0, 2 * (1 - 2 * float(_mistakes(sample.features, sample.domains).mean())))


def joint_error(sample: Sample) -> float | None:
    """λ = ε_s + ε_t in percent, for one classifier that is given the labels of both domains."""
    if sample.labels is None or len(sample.features) < 2 * FOLDS:
        return None
    return 200 * float(_mistakes(sample.features, sample.labels).mean())


def _mistakes(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether a linear classifier gets each row wrong, when it has not been fitted to that row."""
    probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=100))
    folds = KFold(FOLDS, shuffle=True, random_state=0)
    return cross_val_predict(probe, features.astype(float), labels, cv=folds) != labels


def stages(model: Classifier) -> dict[str, list[Any]]:
    """The two-domain layers of each stage, which is named for the size of its output."""
    modules = dict(model.backbone.named_modules())
    ends, titles = [], []
    for stage in getattr(model.backbone, "feature_info", ()):
        inside = (f"{name}.".startswith(f"{stage['module']}.") for name in modules)
        if places := [i for i, is_inside in enumerate(inside) if is_inside]:
            ends.append(places[-1])
            titles.append(f"1/{stage['reduction']}")
    found: dict[str, list[nn.Module]] = defaultdict(list)
    for i, module in enumerate(modules.values()):
        if isinstance(module, TwoDomainNorm):
            # Whatever follows the last stage counts with it.
            found[titles[bisect_left(ends[:-1], i)] if titles else "backbone"].append(module)
    if isinstance(model.bottleneck[1], TwoDomainNorm):
        found["bottleneck"].append(model.bottleneck[1])
    return dict(found)


def nearest_channels(norm: TwoDomainNorm) -> dict[str, float]:
    """From d[i, j] = |μ_t[i] / σ_t[i] − μ_s[j] / σ_s[j]|, on the running statistics.

    Returns:
        Σ_i min_j d[i, j]; Σ_i d[i, i]; and the percentage of channels i whose nearest j is i.
    """
    target = norm.running_mean / (norm.running_var + norm.eps).sqrt()
    source = norm.source_running_mean / (norm.source_running_var + norm.eps).sqrt()
    distances = (target[:, None] - source).abs()
    nearest, twins = distances.amin(1), distances.diagonal()
    return {
        "channels": norm.num_features,
        "nearest_distance": nearest.sum().item(),
        "twin_distance": twins.sum().item(),
        "twin_share": 100 * (twins == nearest).float().mean().item(),
    }


def analyse(model: Classifier, sample: Sample) -> dict[str, Any]:
    gates = [value for name, value in model.state_dict().items() if name.endswith(".gate")]
    return {
        "a_distance": a_distance(sample),
        "joint_error": joint_error(sample),
        "lowest_gate": min((gate.min().item() for gate in gates), default=None),
        "stages": {name: nearest_channels(norms[-1]) for name, norms in stages(model).items()},
    }
