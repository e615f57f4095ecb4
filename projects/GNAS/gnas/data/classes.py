"""Class names. Datasets are matched by them, never by the numbers that their files use."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from recipnorm.common.files import fold


def class_key(name: str) -> str:
    """What identifies a class: its name, whatever the letter case and spacing."""
    return " ".join(fold(name).split())


class Vocabulary(dict[str, int]):
    """Numbers each class when it is first looked up. `names` keeps that first spelling."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        for name in names:
            self.spelling(name)

    def __missing__(self, name: str) -> int:
        if not (key := class_key(name)):
            raise KeyError(name)
        if key not in self:
            self[key] = len(self.names)
            self.names.append(" ".join(name.split()))
        self[name] = self[key]
        return self[key]

    def spelling(self, name: str) -> str:
        return self.names[self[name]]


class Labelled(NamedTuple):
    """Detectron2's records, and the name of each `category_id` in them."""

    class_names: list[str]
    records: list[dict[str, Any]]

    def renumber(self, class_names: Sequence[str]) -> "Labelled":
        """A copy whose category ids index `class_names`. Boxes of other classes are dropped."""
        ids = {class_key(name): index for index, name in enumerate(class_names)}
        new_ids = [ids.get(class_key(name)) for name in self.class_names]
        if new_ids == list(range(len(new_ids))):
            return Labelled(list(class_names), self.records)
        records = []
        for record in self.records:
            annotations = [
                obj | {"category_id": new_id}
                for obj in record["annotations"]
                if (new_id := new_ids[obj["category_id"]]) is not None
            ]
            records.append(record | {"annotations": annotations})
        return Labelled(list(class_names), records)
