"""Accuracy, in percent."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

METRICS = {"accuracy": "accuracy", "mean_class_accuracy": "mean per-class accuracy"}


def score(probabilities: Tensor, labels: Sequence[int], classes: Sequence[str]) -> dict[str, Any]:
    """A class with no image is left out of the mean. With no labels, the accuracies are None."""
    if not labels:
        return {"accuracy": None, "mean_class_accuracy": None, "classes": {}}
    truth = np.array(labels)
    right = 100.0 * (probabilities.argmax(1).numpy() == truth)
    by_class = {
        classes[k]: {"images": int(count), "accuracy": float(right[truth == k].mean())}
        for k, count in zip(*np.unique(truth, return_counts=True), strict=True)
    }
    mean = fmean(entry["accuracy"] for entry in by_class.values())
    return {"accuracy": float(right.mean()), "mean_class_accuracy": mean, "classes": by_class}
