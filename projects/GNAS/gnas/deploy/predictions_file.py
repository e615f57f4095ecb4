"""Writing `predictions.json` one image at a time, so that it can be completed at any point."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gnas.data.classes import class_key
from gnas.deploy.detector import Detections
from recipnorm.common.errors import UserError
from recipnorm.common.storage import replacing

PREDICTIONS_FILE = "predictions.json"
DETECTIONS_FILE = "detections.json"

_MIDDLE = b'\n], "images": ['
_RESERVE_MARGIN = 2**12  # bytes for `_MIDDLE` and the end of the file


class PredictionsWriter:
    """Annotations go straight to `file`, and the entries of the images to `spool` until `finish`.

    The end of `file` is always padded with enough spaces for `finish` to write over, so that
    it needs no new disk space. Both files must be unbuffered: a failed write is then not retried.

    Args:
        categories: a dataset's. A class of the model that is not among them gets a new id.

    Attributes:
        is_complete: to be set once every input has been processed.
    """

    def __init__(
        self,
        file: BinaryIO,
        spool: BinaryIO,
        info: dict[str, Any],
        class_names: Sequence[str],
        categories: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._file, self._spool = file, spool
        self.image_count = self.detection_count = 0
        self.is_complete = False
        ids = {class_key(category["name"]): category["id"] for category in categories}
        last_id = max((int(i) for i in ids.values() if str(i).isdecimal()), default=0)
        categories = list(categories)
        for name in class_names:
            if class_key(name) not in ids:
                ids[class_key(name)] = last_id = last_id + 1
                categories.append({"id": last_id, "name": name})
        self._category_ids = [ids[class_key(name)] for name in class_names]
        header = json.dumps({"info": info, "categories": categories})[:-1] + ', "annotations": ['
        self._start = self._end = _write_at(file, 0, header.encode())
        self._spool_size = 0

    def add(self, image: dict[str, Any], detections: Detections) -> None:
        """Record an image, whose "id" defaults to its number. A failed call records nothing."""
        image = {"id": self.image_count + 1} | image
        columns = detections.boxes.tolist(), detections.scores.tolist(), detections.classes.tolist()
        annotations = [
            {
                "id": number,
                "image_id": image["id"],
                "category_id": self._category_ids[index],
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "iscrowd": 0,
                "score": round(score, 6),
            }
            for number, ((x1, y1, x2, y2), score, index) in enumerate(
                zip(*columns, strict=True), self.detection_count + 1
            )
        ]
        spool_size = _write_at(
            self._spool, self._spool_size, _encode_entries([image], self.image_count)
        )
        end = _write_at(self._file, self._end, _encode_entries(annotations, self.detection_count))
        size = self._file.seek(0, os.SEEK_END)
        _write_at(self._file, size, b" " * (end + spool_size + _RESERVE_MARGIN - size))
        self._end, self._spool_size = end, spool_size
        self.image_count += 1
        self.detection_count += len(annotations)

    def finish(self) -> None:
        self._spool.truncate(self._spool_size)
        self._spool.seek(0)
        _write_at(self._file, self._end, _MIDDLE)
        shutil.copyfileobj(self._spool, self._file)
        ending = f'\n], "complete": {json.dumps(self.is_complete)}}}\n'
        self._file.truncate(_write_at(self._file, self._file.tell(), ending.encode()))

    def copy_annotations(self, source_path: Path, output_path: Path) -> None:
        """Save the finished file's annotations as a JSON list: COCO's format for results."""
        with source_path.open("rb") as source, replacing(output_path) as output:
            source.seek(self._start - 1)  # the opening bracket
            while chunk := source.read(min(2**20, self._end - source.tell())):
                output.write(chunk)
            output.write(b"\n]\n")


def _encode_entries(entries: Sequence[dict[str, Any]], previous_count: int) -> bytes:
    text = "".join(f",\n{json.dumps(entry)}" for entry in entries)
    return (text if previous_count else text[1:]).encode()


def _write_at(file: BinaryIO, offset: int, data: bytes) -> int:
    """Returns the offset after `data`. An unbuffered file may take only a part in one call."""
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
    return file.tell()


@contextmanager
def writing_predictions(path: Path, *writer_args: Any) -> Iterator[PredictionsWriter]:
    """Whatever ends the block, `path` gets the images that were added, if there are any.

    Args:
        writer_args: `PredictionsWriter`'s arguments after the two files.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(buffering=0, dir=path.parent) as spool,
            partial.open("wb", buffering=0) as file,
        ):
            writer = None
            try:
                yield (writer := PredictionsWriter(file, spool, *writer_args))
            finally:
                if writer and writer.image_count:
                    writer.finish()
                    os.fsync(file.fileno())
                    partial.replace(path)
                else:
                    partial.unlink()
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None
