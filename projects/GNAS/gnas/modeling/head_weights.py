"""Starting the ROI heads from another detector's, whose classes may differ."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gnas.data.classes import class_key


def copy_predictor_rows(
    predictor: nn.Module,
    state: dict[str, Tensor],
    stored_names: Sequence[str],
    class_names: Sequence[str],
) -> list[str]:
    """Copy the background's rows and those of each class in both lists, and return those classes.

    Args:
        predictor: has ``cls_score``, of K + 1 rows, and ``bbox_pred``, of 4K or 4.
        state: the state dict of the predictor that was trained on ``stored_names``.
    """
    stored_indices = {class_key(name): index for index, name in enumerate(stored_names)}
    pairs = [
        (index, stored_indices[key])
        for index, key in enumerate(map(class_key, class_names))
        if key in stored_indices
    ]
    with torch.no_grad():
        for name, value in predictor.state_dict().items():
            if (stored := state.get(name)) is None or stored.shape[1:] != value.shape[1:]:
                continue
            if name.startswith("cls_score."):
                for index, stored_index in (*pairs, (-1, -1)):
                    value[index] = stored[stored_index]
            elif name.startswith("bbox_pred."):
                boxes, stored_boxes = value.unflatten(0, (-1, 4)), stored.unflatten(0, (-1, 4))
                if len(stored_boxes) == 1:  # class-agnostic
                    boxes.copy_(stored_boxes)
                elif len(boxes) == len(class_names):
                    for index, stored_index in pairs:
                        boxes[index] = stored_boxes[stored_index]
            elif stored.shape == value.shape:
                value.copy_(stored)
    return [class_names[index] for index, _ in pairs]
