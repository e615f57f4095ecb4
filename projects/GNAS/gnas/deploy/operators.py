"""ONNX for the operators that torch translates badly, or not at all.

Its translations of two that the cells use branch on the shape. ONNX Runtime 1.24 can fail to load
such a branch, and the branches hide the shapes that it optimises by.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.onnx.symbolic_helper import parse_args
from torch.overrides import TorchFunctionMode


@parse_args("v", "i")
def _squeeze(g: Any, x: Any, dim: int) -> Any:
    return g.op("Squeeze", x, g.op("Constant", value_t=torch.tensor([dim])))


@parse_args("v", "i", "i", "i")
def _diagonal(g: Any, x: Any, offset: int, first: int, second: int) -> Any:
    assert offset == 0
    axes = list(ascii_lowercase[: x.type().dim()])
    axes[first] = axes[second] = "z"
    given = "".join(axes)
    return g.op("Einsum", x, equation_s=f"{given}->{given.replace('z', '')}z")


@contextmanager
def without_branches(opset: int) -> Iterator[None]:
    translations: dict[str, Any] = {"aten::squeeze": _squeeze, "aten::diagonal": _diagonal}
    for name, translation in translations.items():
        torch.onnx.register_custom_op_symbolic(name, translation, opset)
    try:
        yield
    finally:
        for name in translations:
            torch.onnx.unregister_custom_op_symbolic(name, opset)


class BicubicAsProducts(TorchFunctionMode):
    """The antialiased resize that fits a ViT's positions to an image, which opset 17 lacks."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is F.interpolate and options["antialias"] and options["mode"] == "bicubic":
            rows, columns = map(_bicubic_matrix, args[0].shape[2:], options["size"])
            return rows @ args[0] @ columns.T
        return func(*args, **options)


def _bicubic_matrix(source: Any, target: Any) -> Tensor:
    """[target, source]: Keys' kernel with a = −½, widened where it shrinks."""
    old, new = (torch.arange(count).float() + 0.5 for count in (source, target))
    scale = (old[-1:] + 0.5) / (new[-1:] + 0.5)
    d = ((old - new[:, None] * scale) / scale.clamp(min=1)).abs().clamp(max=2)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    return weights / weights.sum(1, keepdim=True)
