"""`gnas predict`: images and videos with the boxes drawn, and all of the boxes as COCO JSON."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from gnas.data.drawing import draw_detections, find_font
from gnas.data.output_tag import write_marked_picture
from gnas.deploy.detector import Detections, Detector
from gnas.deploy.plan import Job, Plan, plan_jobs
from gnas.deploy.predictions_file import (
    DETECTIONS_FILE,
    PREDICTIONS_FILE,
    PredictionsWriter,
    writing_predictions,
)
from gnas.deploy.video import Frame, Video, writing_video
from recipnorm.common.ahead import ahead
from recipnorm.common.errors import UserError, is_disk_full
from recipnorm.common.images import count_frames, read_image
from recipnorm.common.runtime import keep_freed_memory
from recipnorm.common.stopping import deferred_stop
from recipnorm.common.storage import replacing

_AHEAD = 8  # images that wait to be detected in, and as many that wait to be drawn


def predict(detector: Detector, inputs: Sequence[Path], output: Path, overwrite: bool) -> int:
    """Returns the exit status: 1 if an input was skipped or incomplete, 128 + N after signal N."""
    plan = plan_jobs(inputs, output, overwrite)
    keep_freed_memory()
    info = {
        "score_threshold": detector.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
        "image_root": os.path.relpath(Path.cwd(), output.resolve()),
    }
    path, categories = output / PREDICTIONS_FILE, plan.dataset.categories if plan.dataset else ()
    with (
        deferred_stop() as get_stop_signal,
        writing_predictions(path, info, detector.class_names, categories) as writer,
        tqdm(total=len(plan.jobs), unit="image") as bar,
    ):
        run = _Run(detector, output, writer, bar, get_stop_signal)
        for message in plan.error_messages:
            run.report_skipped(message)
        try:
            run.process_images([job for job in plan.jobs if not job.is_video])
            for job in run.take_until_stopped(job for job in plan.jobs if job.is_video):
                run.process_video(job)
        except (UserError, OSError) as error:
            if not writer.image_count:
                raise
            raise UserError(
                f"{error}. {path} has the {writer.image_count:,} image(s) and frame(s) before that"
            ) from None
        writer.is_complete = not get_stop_signal()
    if writer.image_count:
        if plan.dataset:
            writer.copy_annotations(path, output / DETECTIONS_FILE)
        elif plan.has_stale_detections:
            (output / DETECTIONS_FILE).unlink()
        counts = f"{writer.detection_count:,} detection(s) in {writer.image_count:,} image(s)"
        print(f"{counts} and frame(s), saved in {output}")
    for note in _list_notes(plan, run):
        print(f"gnas: {note}", file=sys.stderr)
    return 128 + get_stop_signal() if get_stop_signal() else int(run.skipped_count > 0)


class _Run:
    """The model has the calling thread to itself: others decode before it and draw after it."""

    def __init__(
        self,
        detector: Detector,
        output: Path,
        writer: PredictionsWriter,
        bar: tqdm,
        get_stop_signal: Callable[[], int],
    ) -> None:
        self.detector, self.output, self.writer, self.bar = detector, output, writer, bar
        self.get_stop_signal = get_stop_signal
        self.skipped_count = self.at_limit_count = 0

    def report_skipped(self, message: str, status: str = "skipped") -> None:
        self.skipped_count += 1
        self.bar.write(f"{status}: {message}", sys.stderr)

    def take_until_stopped[T](self, items: Iterable[T]) -> Iterator[T]:
        return takewhile(lambda _: not self.get_stop_signal(), items)

    def process_images(self, jobs: Sequence[Job]) -> None:
        def read_images() -> Iterator[tuple[np.ndarray, Job]]:
            for job, image in self.take_until_stopped(
                zip(jobs, ahead(self._read_image, jobs, _AHEAD), strict=True)
            ):
                if isinstance(image, UserError):
                    self.report_skipped(str(image))
                    self.bar.update()
                    continue
                if (frame_count := count_frames(job.source)) > 1:
                    message = f"{job.source}: only the first of its {frame_count:,} frames was read"
                    self.report_skipped(message, "incomplete")
                yield image, job

        def record_images() -> Iterator[tuple[np.ndarray, Job, Detections]]:
            """Before the annotated copies are saved, which could use up the disk space."""
            for image, job, detections in self._detect(read_images()):
                fields = {} if job.image_id is None else {"id": job.image_id}
                self._record(job, image.shape, detections, fields)
                yield image, job, detections

        for _ in ahead(self._save_image, record_images(), _AHEAD):
            pass

    def process_video(self, job: Job) -> None:
        """A failure ends only this video, unless the disk is full."""
        count_before, total_before = self.bar.n, self.bar.total
        try:
            with closing(Video(job.source)) as video:
                self.bar.total += max(video.frame_count - 1, 0)
                self._annotate_video(job, video)
        except UserError as error:
            if is_disk_full(error):
                raise
            self.report_skipped(str(error))
        self.bar.total = total_before - 1 + self.bar.n - count_before

    def _annotate_video(self, job: Job, video: Video) -> None:
        frames, frame_count = iter(video), 0

        def encode_frame(item: tuple[np.ndarray, Frame, Detections]) -> tuple[Frame, Detections]:
            pixels, frame, detections = item
            append(frame._replace(pixels=self._draw(pixels, detections)))
            return frame, detections

        # One thread each, because the frames must stay in order. Both end before their files close.
        decoded: Any = ahead(lambda _: next(frames, None), repeat(None), _AHEAD, threads=1)
        items = ((f.pixels, f) for f in self.take_until_stopped(takewhile(bool, decoded)))
        encoded: Any = ahead(encode_frame, self._detect(items), _AHEAD, threads=1)
        with (
            writing_video(job.target, video.frame_rate) as append,
            closing(decoded),
            closing(encoded),
        ):
            for frame, detections in encoded:
                fields = {"frame": frame_count, "time": round(frame.time, 6)}
                self._record(job, frame.pixels.shape, detections, fields)
                frame_count += 1
            if not frame_count:
                raise UserError(f"{job.source}: {video.error or 'interrupted'}")
        if video.error:
            message = (
                f"{job.source}: damaged, and {frame_count:,} frame(s) were read: {video.error}"
            )
            self.report_skipped(message, "incomplete")

    def _detect[T](
        self, items: Iterable[tuple[np.ndarray, T]]
    ) -> Iterator[tuple[np.ndarray, T, Detections]]:
        waiting: deque[tuple[np.ndarray, T]] = deque()

        def yield_pixels() -> Iterator[np.ndarray]:
            for item in items:
                waiting.append(item)
                yield item[0]

        for detections in self.detector.stream(yield_pixels()):
            yield *waiting.popleft(), detections

    def _read_image(self, job: Job) -> np.ndarray | UserError:
        try:
            return read_image(job.source, self.detector.cfg.INPUT.PIXEL_RANGE)
        except UserError as error:
            return error

    def _draw(self, image: np.ndarray, found: Detections) -> np.ndarray:
        names = self.detector.class_names
        return draw_detections(image, found.boxes, found.classes, found.scores, names)

    def _save_image(self, item: tuple[np.ndarray, Job, Detections]) -> None:
        image, job, detections = item
        with replacing(job.target) as file:
            write_marked_picture(self._draw(image, detections), file, job.target.suffix)

    def _record(
        self, job: Job, shape: Sequence[int], detections: Detections, fields: dict[str, Any]
    ) -> None:
        output_name = job.target.relative_to(self.output).as_posix()
        image = {"file_name": str(job.source), "width": shape[1], "height": shape[0]}
        self.writer.add(image | {"output": output_name} | fields, detections)
        self.at_limit_count += len(detections) == self.detector.cfg.TEST.DETECTIONS_PER_IMAGE
        self.bar.total = max(self.bar.total, self.bar.n + 1)  # a video may not declare its length
        self.bar.update()


def _list_notes(plan: Plan, run: _Run) -> Iterator[str]:
    if plan.other_suffixes:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in plan.other_suffixes.items())
        yield f"ignored files that are not images or videos: {counts}"
    if names := [name for name in run.detector.class_names if not find_font(name)]:
        yield f"no installed font has the characters of {', '.join(names)}: drawn as class numbers"
    if run.at_limit_count:
        limit = run.detector.cfg.TEST.DETECTIONS_PER_IMAGE
        images = f"{run.at_limit_count:,} image(s)"
        yield f"{images} reached the limit of {limit:,} detections: raise --max-detections"
    if run.skipped_count:
        yield f"{run.skipped_count:,} input(s) skipped or incomplete, as named above"
    if run.get_stop_signal():
        yield "interrupted: the remaining inputs were not processed"
