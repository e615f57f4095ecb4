"""How often each image is drawn."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np


def rare_class_weights(records: Sequence[dict[str, Any]], power: float) -> np.ndarray:
    """(The share of the images that show an image's rarest class) ** -power, for each image."""
    shown = [{box["category_id"] for box in record["annotations"]} for record in records]
    counts = Counter(category for categories in shown for category in categories)
    rarest = [min((counts[c] for c in categories), default=len(records)) for categories in shown]
    return (np.array(rarest) / len(records)) ** -power
