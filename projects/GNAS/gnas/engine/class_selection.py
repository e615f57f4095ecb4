"""Which classes a run has, and which boxes of its datasets may be left out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

from gnas.data.benchmark import CLASSES
from gnas.data.catalog import is_registered
from gnas.data.classes import Labelled, Vocabulary, class_key
from recipnorm.common.errors import UserError

_TYPO_SIMILARITY = 0.75  # difflib's ratio for two swapped letters in four


class ClassSelection:
    """Renumbers datasets by class name.

    Args:
        class_names: the model's.
        selected: ``DATASETS.CLASSES``. If it is set, any other class that does not look like a
            misspelling is left out.
        ignored: classes that are always left out.

    Attributes:
        dropped_counts: the boxes that were left out, by class name.
    """

    def __init__(
        self, class_names: Sequence[str], selected: Sequence[str], ignored: Iterable[str]
    ) -> None:
        self.class_names, self._is_explicit = list(class_names), bool(selected)
        check_selected_classes(selected, class_names, "the model")
        self._model_keys = {class_key(name) for name in class_names}
        self._ignored_keys = set(map(class_key, ignored))
        self._kept_keys = set(map(class_key, selected)) or self._model_keys - self._ignored_keys
        self.dropped_counts: Counter[str] = Counter()

    def apply(self, data: Labelled, is_training: bool = False) -> Labelled:
        """A class that is left out of one dataset is also left out of those that follow."""
        dropped_ids = {
            index
            for index, name in enumerate(data.class_names)
            if class_key(name) not in self._kept_keys
        }
        for record in data.records if dropped_ids else ():
            for obj in record["annotations"]:
                if obj["category_id"] in dropped_ids:
                    name = data.class_names[obj["category_id"]]
                    if name not in self.dropped_counts:
                        self._check_droppable(name, record["file_name"], is_training)
                        self._ignored_keys.add(class_key(name))
                    self.dropped_counts[name] += 1
        names = ["" if i in dropped_ids else name for i, name in enumerate(data.class_names)]
        return Labelled(names, data.records).renumber(self.class_names)

    def _check_droppable(self, name: str, image_path: str, is_training: bool) -> None:
        if (key := class_key(name)) in self._ignored_keys | self._model_keys:
            return
        similar = get_close_matches(key, self._model_keys, n=1, cutoff=_TYPO_SIMILARITY)
        if is_training:  # the user selected among these classes, which may have `car` and `cart`
            similar = [other for other in similar if sorted(other) == sorted(key)]
        if similar or not self._is_explicit:
            hint = f" (did you mean {similar[0]!r}?)" if similar else ""
            raise UserError(
                f"{image_path} is labelled with the class {name!r}{hint}, but the model's classes "
                f"are {', '.join(self.class_names)}: rename it, or leave it out by listing it in "
                "DATASETS.IGNORED_CLASSES"
            )


def check_selected_classes(selected: Sequence[str], available: Sequence[str], owner: str) -> None:
    keys = set(map(class_key, available))
    if unknown := [name for name in selected if class_key(name) not in keys]:
        raise UserError(
            f"DATASETS.CLASSES has {unknown[0]!r}, but {owner} has {', '.join(available)}"
        )


def find_training_classes(
    train: Mapping[str, Labelled], selected: Sequence[str], ignored: Sequence[str]
) -> list[str]:
    available = Vocabulary(name for data in train.values() for name in data.class_names).names
    check_selected_classes(selected, available, "DATASETS.TRAIN")
    ignored_keys = set(map(class_key, ignored))
    names = Vocabulary(selected).names or [n for n in available if class_key(n) not in ignored_keys]
    if not names:
        raise UserError(f"{', '.join(train)}: no image has an object to train on")
    if not selected and all(map(is_registered, train)):
        return names
    # In the benchmark's order, so that its lists can be evaluated too.
    return list(CLASSES) if set(map(class_key, names)) == set(CLASSES) else names
