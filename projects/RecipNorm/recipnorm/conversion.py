"""From BatchNorm to two-domain layers and back, with the same output in evaluation."""

from typing import Any

from torch import Tensor, nn

from .base import TwoDomainNorm
from .factory import BATCH_NORMS, NormFactory, get_norm

_DIMS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3, nn.SyncBatchNorm: None}
_STATE = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


def convert(model: nn.Module, norm: str | NormFactory = "RN", **layer_kwargs: Any) -> nn.Module:
    """Replace a model's BatchNorms in place, keeping their weights, statistics and settings.

    The new layers have new parameters, so convert before building the optimizer or wrapping in DDP.
    A `FrozenBatchNorm2d` follows the layer before it: it stays as it is after a frozen convolution,
    and becomes a trainable layer after a trainable one.

    Args:
        norm: as in `get_norm`.
        layer_kwargs: passed to every new layer, and stronger than the old layer's settings.

    Returns:
        The model, or the new layer if the model is itself a BatchNorm.
    """
    layers: dict[nn.Module, nn.Module] = {}
    after_trainable = True
    for name, module in model.named_modules():
        if isinstance(module, tuple(_DIMS)) or (_is_frozen_norm(module) and after_trainable):
            layers[module] = _converted(name, module, norm, layer_kwargs)
        elif parameters := list(module.parameters(recurse=False)):
            after_trainable = any(parameter.requires_grad for parameter in parameters)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no BatchNorm to convert")
    return _replace(model, layers)


def to_batchnorm(model: nn.Module) -> nn.Module:
    """Replace a model's two-domain layers in place with the BatchNorms they are in evaluation.

    Returns:
        The model, or the BatchNorm if the model is itself a two-domain layer.
    """
    return _replace(model, {m: _folded(m) for m in model.modules() if isinstance(m, TwoDomainNorm)})


def _is_frozen_norm(module: nn.Module) -> bool:
    """Detectron2, torchvision and timm each have their own, alike in name and buffers."""
    return any(cls.__name__.startswith("FrozenBatchNorm") for cls in type(module).__mro__)


def _converted(name: str, old: Any, norm: str | NormFactory, options: dict[str, Any]) -> nn.Module:
    if old.running_mean is None:
        raise ValueError(f"Cannot convert {name or old}: it has track_running_stats=False")
    settings = _settings(old)
    if isinstance(old, nn.SyncBatchNorm) and options.get("sync", True):
        settings |= {"sync": True, "process_group": old.process_group}
    dims = next((dims for cls, dims in _DIMS.items() if isinstance(old, cls)), 2)
    new: Any = get_norm(norm, len(old.running_mean), dims, **settings | options)
    _inherit(new, old, {k: v for k in _STATE if (v := getattr(old, k, None)) is not None})
    if hasattr(old, "act") and not _is_frozen_norm(old):
        new.batchnorm_class = type(old)  # For `to_batchnorm` to give timm's own layer back.
    return new


def _folded(old: TwoDomainNorm) -> nn.Module:
    state = {name: getattr(old, name) for name in _STATE}
    state["weight"], state["bias"] = old.inference_affine()
    # Without parameters a layer may still scale its output, as TransNorm does.
    affine = old.affine or state["weight"] is not old.weight
    if not affine:
        del state["weight"], state["bias"]
    cls = getattr(old, "batchnorm_class", BATCH_NORMS[old.dims])
    new = cls(old.num_features, **_settings(old) | {"affine": affine})
    if isinstance(new, nn.SyncBatchNorm):
        new.process_group = old.process_group
    _inherit(new, old, state)
    return new


def _settings(old: Any) -> dict[str, Any]:
    """Constructor arguments that every norm has. Frozen ones lack some."""
    return {
        "eps": old.eps,
        "momentum": getattr(old, "momentum", 0.1),
        "affine": getattr(old, "affine", True),
        "device": old.running_mean.device,
        "dtype": old.running_mean.dtype,
    }


def _inherit(new: nn.Module, old: nn.Module, state: dict[str, Tensor]) -> None:
    """Load `state`, and take over what trains: gates and other additions follow the old weight."""
    new.load_state_dict(state)
    trains = {name: parameter.requires_grad for name, parameter in old.named_parameters()}
    for name, parameter in new.named_parameters():
        twin = name.removeprefix("source_")
        parameter.requires_grad_(trains.get(twin, trains.get("weight", True)))
    new.train(old.training)
    if hasattr(old, "act"):
        # timm's BatchNormAct2d. A hook, unlike a wrapper, leaves the state dict's keys as they are.
        if not hasattr(new, "act"):
            new.register_forward_hook(_drop_and_activate)
        new.drop, new.act = old.drop, old.act


def _drop_and_activate(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return layer.act(layer.drop(output))


def _replace(model: nn.Module, layers: dict[nn.Module, nn.Module]) -> nn.Module:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in layers:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layers[module])
    return layers.get(model, model)
