"""Reading configs: packaged names, `_BASE_` chains and KEY VALUE overrides."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from gnas.defaults import add_gnas_config
from recipnorm.common.errors import UserError

PACKAGED = Path(__file__).parent / "configs"
MAX_FILE_BYTES = 1 << 20
MAX_BASES = 20
MAX_VALUES = 100_000  # YAML's aliases can make a small file stand for any number of values
# YAML 1.1 reads 010 as 8, 12:30 as 750, and the class "no" as False. These stay text.
_MISREAD = re.compile(r"[-+]?0[\d_]+|[-+]?\d+(:[\d.]+)+|yes|no|on|off", re.IGNORECASE)
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
# These change where and how fast a run goes, and not what it finds.
INCIDENTAL = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "DATALOADER.NUM_WORKERS",
    "SOLVER.CHECKPOINT_PERIOD",
    "MODEL.TIMM.CACHE",
    "MODEL.TIMM.CACHE_DIR",
    "TEST.IMS_PER_BATCH",
    "CUDNN_BENCHMARK",
)

Settings = dict[str, Any]  # by full key, such as "SOLVER.BASE_LR"


def load_config(name: str | Path, opts: Sequence[Any] = (), *, gpu: bool = False) -> CfgNode:
    """The config in a file, or of a packaged name, with [KEY, VALUE, …] applied on top.

    Unless they are set, the output folder is ``output/<name>``, and the device is the GPU if there
    is one or if ``gpu`` insists.
    """
    path = find_file(str(name), Path())
    cfg = default_config(gpu)
    cfg.OUTPUT_DIR = f"output/{path.stem}"
    for file, settings in _layers(path):
        _apply(cfg, settings, str(file))
    _apply(cfg, _pairs(opts), "command line")
    return cfg


def restore_config(
    settings: Settings, origin: str, opts: Sequence[Any] = (), *, gpu: bool = False
) -> CfgNode:
    """The config that ``flatten`` stored, on this machine's device, with overrides."""
    cfg = default_config(gpu)
    # Detectron2's versions differ in a few keys, none of which we read. Two are the machine's own.
    known = flatten(cfg).keys() - {"MODEL.DEVICE", "MODEL.TIMM.CACHE_DIR"}
    _apply(cfg, {key: value for key, value in settings.items() if key in known}, origin)
    _apply(cfg, _pairs(opts), "command line")
    return cfg


def flatten(node: Mapping[str, Any], prefix: str = "") -> Settings:
    settings = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            settings.update(flatten(value, f"{prefix}{key}."))
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def is_same_value(first: Any, second: Any) -> bool:
    """Equality of two config values, where a tuple equals a list and 32 equals 32.0."""
    return json.loads(json.dumps(first)) == json.loads(json.dumps(second))


def read_layered_settings(path: Path) -> Settings:
    """The keys that a YAML file and its bases set, which may include another project's."""
    return {key: value for _, settings in _layers(path) for key, value in settings.items()}


def read_settings(path: Path) -> Settings:
    """One YAML file, without following its `_BASE_`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path}: a config may have at most {MAX_FILE_BYTES >> 20} MiB")
        data = yaml.load(path.read_bytes(), _Loader)
        if not isinstance(data, dict):
            raise UserError(f"{path}: expected `KEY: value` lines")
        return flatten(data)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except OverflowError:
        raise UserError(f"{path}: a config may have at most {MAX_VALUES:,} values") from None
    except RecursionError:
        raise UserError(f"{path}: the config is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    """Safe YAML, without the readings that nobody means. Too many values are an OverflowError."""

    def construct_document(self, node: yaml.Node) -> Any:
        # Before they are built: merging aliases with `<<` already copies them.
        if any(count > MAX_VALUES for count, _ in enumerate(_walk(node))):
            raise OverflowError
        return super().construct_document(node)

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and _MISREAD.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would drop all that the first of two equal keys holds.
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in keys.most_common(1):
            if count > 1:
                raise ValueError(f"{key} appears twice")
        return super().construct_mapping(node, deep)


def _walk(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if isinstance(node, yaml.CollectionNode):
        for child in node.value:
            yield from _walk(child[1] if isinstance(node, yaml.MappingNode) else child)


def default_config(gpu: bool = False) -> CfgNode:
    cfg = get_cfg()
    add_gnas_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if gpu or torch.cuda.is_available() else "cpu"
    return cfg


def find_file(name: str, folder: Path, shipped: Path = PACKAGED, kind: str = "config") -> Path:
    """A path from this folder, or else the name of a packaged file."""
    packaged = {path.stem: path for path in shipped.glob("*.yaml")}
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    if found := packaged.get(name.removesuffix(".yaml")):
        return found
    names = ", ".join(sorted(file.name for file in packaged.values()))
    raise UserError(f"no {kind} {path}: it is neither a file nor one of {names}")


def _layers(path: Path) -> list[tuple[Path, Settings]]:
    """The file and its bases, the innermost base first."""
    layers: list[tuple[Path, Settings]] = []
    while len(layers) <= MAX_BASES:
        settings = read_settings(path)
        layers.insert(0, (path, settings))
        if "_BASE_" not in settings:
            return layers
        # A user's gnas_mini.yaml may extend the packaged file of the same name.
        name = str(settings.pop("_BASE_"))
        try:
            path = find_file(name, PACKAGED if name == path.name else path.parent)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    raise UserError(f"{path}: `_BASE_` goes in a circle, or more than {MAX_BASES} files deep")


def _pairs(opts: Sequence[Any]) -> Settings:
    keys = [str(key) for key in opts[::2]]
    if flag := next((key for key in keys if key.startswith("-")), None):
        raise UserError(f"put {flag} before the KEY VALUE pairs")
    if len(opts) % 2:
        raise UserError(f"overrides come as KEY VALUE pairs, and {keys[-1]} has no value")
    return dict(zip(keys, opts[1::2], strict=True))


def _apply(cfg: CfgNode, settings: Settings, origin: str) -> None:
    current, defaults = flatten(cfg), flatten(default_config())
    values = {}
    for key, value in settings.items():
        if value is None and any(known.startswith(f"{key}.") for known in current):
            continue  # a section whose keys are all commented out
        if key not in current:
            close = get_close_matches(key.upper(), current, n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise UserError(f"{origin}: unknown key {key}{hint}")
        try:
            values[key] = _like(defaults[key], value)
        except TypeError as expected:
            raise UserError(f"{origin}: {key} takes {expected}, not {value!r}") from None
    if cfg.SOLVER.SCALE_WITH_BATCH and values.get("SOLVER.IMS_PER_BATCH", 0) > 0:
        values = _scaled(cfg, values["SOLVER.IMS_PER_BATCH"] / cfg.SOLVER.IMS_PER_BATCH) | values
    for key, value in values.items():
        assign(cfg, key, value)


def assign(cfg: CfgNode, key: str, value: Any) -> None:
    """Set a full key, such as "SOLVER.BASE_LR"."""
    *parents, last = key.split(".")
    for parent in parents:
        cfg = cfg[parent]
    cfg[last] = value


def _scaled(cfg: CfgNode, factor: float) -> Settings:
    """The linear scaling rule: the same images in all, at a rate that follows the batch."""
    return {
        "SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * factor,
        "SOLVER.MAX_ITER": max(1, round(cfg.SOLVER.MAX_ITER / factor)),
        "SEARCH.MAX_ITER": max(1, round(cfg.SEARCH.MAX_ITER / factor)),
        "SOLVER.STEPS": tuple(round(step / factor) for step in cfg.SOLVER.STEPS),
    }


def _like(default: Any, value: Any) -> Any:
    """The value as the default's type, however it was typed. Raises TypeError(what is expected)."""
    if isinstance(default, str):
        if isinstance(value, list | tuple | bool):
            raise TypeError("text")
        return "" if value is None else str(value)
    if _is_number(default) and re.fullmatch(r"\d{1,18}", str(value)):
        value = int(value)  # also 01, as `seq -w` writes it
    if isinstance(value, str) and not _is_one_name(default, value):
        value = _literal(value)
    if isinstance(default, list | tuple):
        items = value if isinstance(value, list | tuple) else [] if value in ("", None) else [value]
        if default and _is_number(default[0]) and not all(map(_is_number, items)):
            raise TypeError("a list of numbers")
        return type(default)(items)
    if isinstance(default, bool):
        value = _SWITCHES.get(str(value).lower(), value)
        if value not in (True, False):
            raise TypeError("True or False")
        return bool(value)
    if default is None and value is None:
        return None
    if not _is_number(value):
        raise TypeError("a number")
    if isinstance(default, int):
        if value != int(value):
            raise TypeError("a whole number")
        return int(value)
    return float(value)


def _is_one_name(default: Any, text: str) -> bool:
    """Whether this is a lone name or path, for a key that takes several."""
    names = isinstance(default, list | tuple) and all(isinstance(item, str) for item in default)
    return names and not text.lstrip().startswith(("(", "[", "'", '"'))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _literal(text: str) -> Any:
    """Python's spelling of a value, as Detectron2 reads it, or else YAML's."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip())
    if text.startswith("(") and text.endswith(")"):  # a tuple whose quotes the shell took
        text = f"[{text[1:-1]}]"
    with suppress(yaml.YAMLError, ValueError, RecursionError, OverflowError):
        return yaml.load(text, _Loader)
    return text
