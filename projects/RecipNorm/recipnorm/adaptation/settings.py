"""What a run can be told. The defaults are the paper's recipe. This imports no torch."""

from dataclasses import dataclass
from typing import Any

PAPER_STEPS = 20_004
# From the spelling on the command line to the papers'.
METHOD_NAMES = {
    "source-only": "Source only",
    "dann": "DANN",
    "cdan": "CDAN",
    "etn": "ETN",
    "ba3us": "BA³US",
}
NORM_NAMES = {
    name.lower(): name for name in ("RN", "BN", "DomainBN", "AutoDIAL", "DSBN", "TransNorm")
}
_LAYER_OPTIONS = ("fixed_gate", "compensation", "distance", "group_size")
RN_OPTIONS = (*_LAYER_OPTIONS, "gate_decay")


@dataclass(frozen=True)
class Recipe:
    """With the data, this decides a run's weights. So none of it may change on resuming."""

    method: str = "cdan"
    norm: str = "rn"
    backbone: str = "resnet50.tv_in1k"
    weights: str = "pretrained"
    steps: int = PAPER_STEPS
    seed: int = 0
    batch_size: int = 36
    image_size: int = 224
    lr: float = 1e-3
    precision: str = "mixed"
    complement_weight: float = 1.0
    fixed_gate: float | None = None
    compensation: bool = True
    distance: str = "l2"
    group_size: int | None = None
    gate_decay: bool = True
    pixel_range: tuple[float, ...] = ()

    @property
    def sees_target(self) -> bool:
        return (self.method, self.norm) != ("source-only", "bn")

    @property
    def protocol(self) -> str:
        return "adaptation" if self.sees_target else "source-only"

    @property
    def title(self) -> str:
        return f"{METHOD_NAMES[self.method]} + {NORM_NAMES[self.norm]}"

    @property
    def layer_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LAYER_OPTIONS if self.norm == "rn"}


@dataclass(frozen=True)
class Conduct:
    """How a run is carried out. Any of it may change on resuming."""

    device: str | None = None
    checkpoint_period: int = 500
    eval_period: int | None = None
    report: bool = True


def default_steps(method: str) -> int:
    return 5_000 if method == "ba3us" else PAPER_STEPS


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
