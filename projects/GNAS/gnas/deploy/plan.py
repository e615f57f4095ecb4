"""Which files `gnas predict` reads, and where the annotated copy of each goes."""

import mimetypes
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from gnas.data.coco import CocoIndex, read_coco_index
from gnas.data.output_tag import is_marked
from gnas.deploy.predictions_file import DETECTIONS_FILE, PREDICTIONS_FILE
from gnas.deploy.video import VIDEO_SUFFIXES, Video
from recipnorm.common.errors import UserError
from recipnorm.common.files import check_overwrite, contains_bytes, files_under, fold
from recipnorm.common.images import IMAGE_SUFFIXES

# Formats that cannot be read. Such a file is an input that fails, not an unrelated file.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr")
_LABEL_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".yaml")  # too many to open with FFmpeg


class Job(NamedTuple):
    source: Path
    target: Path
    is_video: bool
    image_id: Any = None  # in the COCO dataset that is the input


@dataclass
class Plan:
    """
    Attributes:
        error_messages: one for each input that has no job.
        other_suffixes: the number of files in the input directories that are not media, by suffix.
        dataset: set if the input is a COCO JSON.
        has_stale_detections: the `predictions.json` to be replaced has a `detections.json`.
    """

    jobs: list[Job] = field(default_factory=list)
    error_messages: list[str] = field(default_factory=list)
    other_suffixes: Counter[str] = field(default_factory=Counter)
    dataset: CocoIndex | None = None
    has_stale_detections: bool = False


def plan_jobs(inputs: Sequence[Path], output: Path, overwrite: bool) -> Plan:
    """No target is an input, or any other file that `gnas predict` did not write."""
    if output.exists() and not output.is_dir():
        raise UserError(f"{output}: --output takes a folder, and this is a file")
    plan = Plan()
    if len(inputs) == 1 and inputs[0].suffix.lower() == ".json":
        plan.dataset = read_coco_index(inputs[0])
        root = os.path.commonpath([path.parent for path in plan.dataset.image_ids])
        names = {path: path.relative_to(root) for path in plan.dataset.image_ids}
    else:
        names = _find_sources(inputs, plan)

    # By what they resolve to, so that no link or other spelling of a path leads to an input.
    taken = {fold(str(path.resolve())) for path in names}

    def is_available(target: Path) -> bool:
        is_foreign = os.path.lexists(target) and (target.is_symlink() or not is_marked(target))
        return not is_foreign and fold(str(target.resolve())) not in taken

    for source, name in names.items():
        is_video = not plan.dataset and _is_video(source)
        target = next(filter(is_available, _generate_targets(output / name, is_video)))
        taken.add(fold(str(target.resolve())))
        check_overwrite(target, overwrite, is_marked)
        image_id = plan.dataset.image_ids[source] if plan.dataset else None
        plan.jobs.append(Job(source, target, is_video, image_id))
    predictions = output / PREDICTIONS_FILE
    check_overwrite(predictions, overwrite, _is_predictions_file)
    if plan.dataset:
        if predictions.resolve() == inputs[0].resolve():
            raise UserError(f"{predictions} is the input: choose another --output")
        check_overwrite(output / DETECTIONS_FILE, overwrite, _is_detections_file)
    elif (output / DETECTIONS_FILE).is_file():
        plan.has_stale_detections = _is_detections_file(output / DETECTIONS_FILE)
    return plan


def _is_predictions_file(path: Path) -> bool:
    return contains_bytes(path, b'{"info": {"score_threshold": ', 64)


def _is_detections_file(path: Path) -> bool:
    is_list = contains_bytes(path, b'[\n{"id": 1, "image_id"', 64) or path.stat().st_size <= 4
    return is_list and path.with_name(PREDICTIONS_FILE).exists()


def _find_sources(inputs: Sequence[Path], plan: Plan) -> dict[Path, Path]:
    """Each file to read, with its name in the output directory. Omissions are added to `plan`."""
    names: dict[Path, Path] = {}
    annotated_inputs = []
    for path in inputs:
        try:
            files = dict(_list_files(path, plan.other_suffixes))
        except UserError as error:
            plan.error_messages.append(str(error))
            continue
        if not files:
            plan.error_messages.append(f"{path}: holds no images or videos")
        # An earlier run's outputs are no inputs, wherever they lie.
        originals = {file: name for file, name in files.items() if not is_marked(file)}
        if len(originals) < len(files):
            annotated_inputs.append(f"{path}: drawn by gnas predict; give it the originals")
        # Each of several directories keeps its name, which tells day/1.jpg from night/1.jpg.
        prefix = path.resolve().name if path.is_dir() and len(inputs) > 1 else ""
        names |= {file: prefix / name for file, name in originals.items() if file not in names}
    plan.error_messages += [] if names else annotated_inputs
    return names


def _list_files(path: Path, other_suffixes: Counter[str]) -> Iterator[tuple[Path, Path]]:
    """Each media file of an input, with its name inside that input."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            raise UserError(f"{path}: a COCO dataset must be the only input, to keep its ids")
        yield path, Path(path.name)
        return
    for name in sorted(files_under(path, [""])):
        if _has_image_suffix(file := path / name) or _is_video(file):
            yield file, Path(name)
        else:
            other_suffixes[file.suffix.lower() or file.name] += 1


def _has_image_suffix(path: Path) -> bool:
    media_type = mimetypes.guess_type(path.name)[0] or ""
    return path.suffix.lower() in (
        *IMAGE_SUFFIXES,
        *_UNSUPPORTED_SUFFIXES,
    ) or media_type.startswith("image/")


def _is_video(path: Path) -> bool:
    """By its suffix or, where that is unknown, by whether FFmpeg finds a video in it."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    if _has_image_suffix(path) or path.suffix.lower() in _LABEL_SUFFIXES or not path.is_file():
        return False
    try:
        Video(path).close()
    except UserError:
        return (mimetypes.guess_type(path.name)[0] or "").startswith("video/")
    return True


def _generate_targets(path: Path, is_video: bool) -> Iterator[Path]:
    """a.jpg, a-2.jpg, a-3.jpg, …, in a format that any viewer shows."""
    suffix = path.suffix
    if suffix.lower() not in (".jpg", ".jpeg", ".png"):
        suffix = ".mp4" if is_video else ".jpg"
    for number in count(1):
        yield path.with_name(f"{path.stem}{f'-{number}' if number > 1 else ''}{suffix}")
