"""Our reader behind Detectron2's `DatasetCatalog`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import pascal_voc

from gnas.data.benchmark import CLASSES, DOMAINS, LIST_DOMAINS, find_lists
from gnas.data.box_conventions import BoxConventions
from gnas.data.own import read_unlabelled
from gnas.data.voc import Record, read_voc, read_voc_images
from recipnorm.common.errors import UserError
from recipnorm.common.files import StrPath


@dataclass
class _VOCDataset:
    """A catalog entry that reads its files on the first call only."""

    dirname: Path
    split: str
    class_names: tuple[str, ...]

    @cached_property
    def _records(self) -> list[Record]:
        return read_voc(self.dirname, self.split, self.class_names)

    def __call__(self) -> list[Record]:
        return list(self._records)


class _BenchmarkDataset(_VOCDataset):
    """An entry that `register_benchmark` made, and so may replace."""


def is_registered(name: str) -> bool:
    return name in DatasetCatalog


def get_benchmark_domain(name: str) -> str | None:
    """`night_rainy` for `night_rainy_train`. None for a dataset that only has a similar name."""
    if is_registered(name) and isinstance(DatasetCatalog[name], _BenchmarkDataset):
        return next(domain for domain in DOMAINS if name.startswith(f"{domain}_"))
    return LIST_DOMAINS.get(name)


def register_voc(name: str, dirname: StrPath, split: str, class_names: Sequence[str]) -> None:
    """Register the list `<dirname>/ImageSets/Main/<split>.txt`. No file is read until it is used.

    Args:
        dirname: holds `Annotations`, `ImageSets` and `JPEGImages`.
        class_names: in the order of their category ids.
    """
    _register(name, _VOCDataset(Path(dirname).expanduser().absolute(), split, tuple(class_names)))


def register_benchmark(root: StrPath) -> list[str]:
    """Register the Diverse Weather Dataset's lists under `root`, and return their names.

    They replace those of an earlier call. A name that the user has registered stays theirs.
    """
    found = {name: _BenchmarkDataset(*place, CLASSES) for name, place in find_lists(root).items()}
    for name, dataset in list(DatasetCatalog.items()):
        if isinstance(dataset, _BenchmarkDataset) and dataset != found.get(name):
            DatasetCatalog.remove(name)
    for name, dataset in found.items():
        if name not in DatasetCatalog:
            MetadataCatalog.pop(name, None)
            _register(name, dataset)
    return list(found)


def _register(name: str, dataset: _VOCDataset) -> None:
    DatasetCatalog.register(name, dataset)
    MetadataCatalog.get(name).set(
        thing_classes=list(dataset.class_names),
        dirname=str(dataset.dirname),
        split=dataset.split,
        year=2007,
        evaluator_type="pascal_voc",
    )


def labelled_records(name: str, conventions: BoxConventions | None = None) -> list[Record]:
    """A registered dataset's records, with the `difficult` flags that evaluation needs."""
    dataset = _entry(name)
    if conventions and isinstance(dataset, _VOCDataset):
        return read_voc(
            dataset.dirname, dataset.split, dataset.class_names, conventions=conventions
        )
    return dataset()


def unlabelled_records(name_or_path: StrPath) -> list[Record]:
    """Records without annotations, of a registered dataset or of the images at a path.

    The annotation files of a VOC list are not opened, and need not exist.
    """
    name = str(name_or_path)
    if not is_registered(name):
        if not Path(name).expanduser().exists():
            raise UserError(f"{name} is neither a registered dataset nor a file or folder")
        return read_unlabelled(Path(name).expanduser())
    dataset = _entry(name)
    if isinstance(dataset, _VOCDataset):
        return read_voc_images(dataset.dirname, dataset.split)
    return [{k: v for k, v in record.items() if k != "annotations"} for record in dataset()]


def _entry(name: str) -> Callable[[], list[Record]]:
    if name not in DatasetCatalog:
        raise UserError(f"the dataset {name} is not registered")
    dataset = DatasetCatalog[name]
    # Detectron2's own VOC reader leaves `difficult` out, so its datasets are read with ours.
    if getattr(dataset, "__module__", None) == pascal_voc.__name__:
        meta = MetadataCatalog.get(name)
        return _VOCDataset(Path(meta.dirname), meta.split, tuple(meta.thing_classes))
    return dataset
