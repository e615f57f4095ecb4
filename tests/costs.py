"""What a training pass costs, in ways that do not depend on the machine."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def saved_bytes(module, x):
    """The activations that autograd keeps for the backward pass, each storage counted once."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = module(x)
    y.sum().backward()
    for parameter in module.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())


class _Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name()
        self.calls += not (operator.is_view or "_unsafe_view" in name or "empty" in name)
        return operator(*args, **(kwargs or {}))


def operator_calls(module, x):
    """The operators of a forward and backward pass that compute something: no views."""
    module.zero_grad()
    with _Counter() as counter:
        module(x).sum().backward()
    return counter.calls
