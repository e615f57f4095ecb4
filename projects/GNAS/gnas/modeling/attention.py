"""A ViT's attention on the CPU, at over twice the speed of torch's fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class AttentionByHead(TorchFunctionMode):
    """Inside this context, bfloat16 attention is softmax(QKᵀ/√d) V for one head at a time.

    Plain products go to oneDNN, which the fused kernel does not use on every CPU, and one head's
    scores stay in the cache.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            plain = not any(isinstance(value, Tensor) or value for value in options.values())
            if plain and all(x.is_cpu and x.dtype == torch.bfloat16 for x in args):
                return _attend(*args)
        return func(*args, **options)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scaled = query * query.shape[-1] ** -0.5
    heads = zip(*(x.flatten(0, -3).contiguous() for x in (scaled, key, value)), strict=True)
    return torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads]).unflatten(
        0, query.shape[:-2]
    )
