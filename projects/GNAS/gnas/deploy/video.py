"""Reading and writing videos as RGB frames with timestamps, through PyAV."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np

from gnas.data.output_tag import write_video_tag
from recipnorm.common.errors import UserError
from recipnorm.common.images import MAX_PIXELS, Turn, apply_orientation
from recipnorm.common.storage import replacing

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".vob", ".wmv"),
    *(".asf", ".ts", ".mts", ".m2ts", ".flv", ".mxf", ".ogv", ".gif", ".h264", ".h265", ".hevc"),
)
_TIME_BASE = Fraction(1, 90_000)
# FFmpeg also opens text files and still images as videos.
_OTHER_FORMATS = re.compile(r"tty|bin|xbin|adf|idf|ico|image2.*|.*_pipe")
# A decoder's other errors are about metadata, or about references before a cut.
_DECODER_DATA_LOSS = re.compile("error while decoding|damaged|invalid nal|error y=", re.IGNORECASE)


class Frame(NamedTuple):
    """`pixels` is (H, W, 3) RGB. `time` and `duration` are in seconds, from the first frame."""

    pixels: np.ndarray
    time: float
    duration: float


class Video:
    """A file's frames as a player shows them: rotated, mirrored and with square pixels.

    Attributes:
        frame_count: as the container declares it, or 0.
        error: after iteration, the first sign that frames are missing or corrupt, or "".
    """

    def __init__(self, path: Path) -> None:
        # A demuxer that skips corrupt data reports it in FFmpeg's log only.
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        logging.getLogger("libav").setLevel(logging.CRITICAL + 1)
        try:
            # The whitelist keeps a playlist from opening a URL.
            options = {"protocol_whitelist": "file"}
            self._container = av.open(f"file:{path}", container_options=options)
        except av.FFmpegError as error:
            raise UserError(f"{path}: not a video that can be read: {error.strerror}") from None
        self._stream = cast(Any, self._container.streams.best("video"))
        if error_message := self._check_stream():
            self.close()
            raise UserError(f"{path}: {error_message}")
        self.frame_count, self.error = self._stream.frames, ""
        rate = self._stream.average_rate or self._stream.guessed_rate or 25
        self.frame_rate = Fraction(rate.numerator, rate.denominator)

    def _check_stream(self) -> str:
        stream = self._stream
        if (
            stream is None
            or stream.codec_context is None
            or stream.disposition & av.stream.Disposition.attached_pic
            or _OTHER_FORMATS.fullmatch(self._container.format.name)
        ):
            return "not a video that can be read"
        pixel_count = stream.codec_context.width * stream.codec_context.height
        if pixel_count * max(float(stream.sample_aspect_ratio or 1), 1) > MAX_PIXELS:
            return f"a frame has more than {MAX_PIXELS:,} pixels"
        return ""

    def close(self) -> None:
        self._container.close()

    def __iter__(self) -> Iterator[Frame]:
        period, offset, previous = 1 / float(self.frame_rate), None, None
        is_avi = self._container.format.name == "avi"
        for frame in self._decode_frames():
            expected_time = previous.time + previous.duration if previous else 0.0
            time = expected_time
            # AVI stores no presentation times, and FFmpeg's guesses are wrong with B-frames.
            if (ticks := frame.dts if is_avi else frame.pts) is not None:
                timestamp = float(ticks * self._stream.time_base)
                # Timestamps start again where recordings were joined.
                if offset is None or (previous and timestamp - offset <= previous.time):
                    offset = timestamp - expected_time
                time = timestamp - offset
            duration = float((frame.duration or 0) * self._stream.time_base) or period
            yield (previous := Frame(self._convert_pixels(frame), time, duration))
        if previous is None:
            self.error = self.error or "no frame could be decoded"
        # The AVI demuxer stops at a cut without an error.
        elif is_avi and previous.time / period + 1.5 < self.frame_count:
            self.error = self.error or f"its header declares {self.frame_count:,} frames"

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Continues after corrupt data, as FFmpeg does, and records it in `error`."""
        packets = self._container.demux(self._stream)
        while True:
            frames, errors = [], []
            with av.logging.Capture() as log:
                try:
                    if (packet := next(packets, None)) is None:
                        return
                    frames = packet.decode()
                    if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                        errors.append("a frame is corrupt")
                except av.FFmpegError as error:
                    errors.append(str(error.strerror))
            errors += [
                " ".join(message.split())
                for _, source, message in log
                if source == self._container.format.name or _DECODER_DATA_LOSS.search(message)
            ]
            self.error = self.error or next(iter(errors), "")
            yield from frames

    def _convert_pixels(self, frame: av.VideoFrame) -> np.ndarray:
        width = max(1, round(frame.width * float(self._stream.sample_aspect_ratio or 1)))
        pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        # The matrix maps (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(cast(bytes, side_data), np.int32)[:5].tolist()
        turn = Turn(True, c < 0, b < 0) if abs(b) > abs(a) else Turn(False, a < 0, d < 0)
        return apply_orientation(pixels, turn)


@contextmanager
def writing_video(path: Path, frame_rate: Fraction) -> Iterator[Callable[[Frame], None]]:
    """Yields a function that appends a frame. The file, H.264 in MP4, appears when it is whole."""
    with replacing(path) as file:
        container = av.open(file, "w", format="mp4")
        try:
            yield (encoder := _Encoder(container, frame_rate)).append
            encoder.write_packets(None)
            container.close()
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise UserError(f"{path}: cannot be encoded: {error.strerror}") from None
        finally:
            with suppress(av.FFmpegError, OSError):
                container.close()
        write_video_tag(file)


class _Encoder:
    def __init__(self, container: Any, frame_rate: Fraction) -> None:
        self._container, self._durations, self._last_pts = container, dict[int, int](), -1
        rate = min(frame_rate, Fraction(1000)).limit_denominator(1001) or 1
        self._stream = container.add_stream("h264", rate, {"preset": "veryfast", "crf": "20"})
        # 4:2:0 is what browsers decode. The colour matrix is the one that PyAV converts RGB with.
        self._stream.codec_context.pix_fmt, self._stream.codec_context.colorspace = "yuv420p", 6
        self._stream.time_base = self._stream.codec_context.time_base = _TIME_BASE
        # With B-frames, MP4 gives a variable frame rate the wrong total duration.
        self._stream.codec_context.max_b_frames = 0

    def append(self, frame: Frame) -> None:
        height, width = frame.pixels.shape[:2]
        pixels = np.pad(frame.pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # 4:2:0
        if self._last_pts < 0:
            context = self._stream.codec_context
            context.height, context.width = pixels.shape[:2]
        video_frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        self._last_pts = max(round(frame.time / _TIME_BASE), self._last_pts + 1)
        video_frame.pts, video_frame.time_base = self._last_pts, _TIME_BASE
        self._durations[self._last_pts] = round(frame.duration / _TIME_BASE)
        self.write_packets(video_frame)

    def write_packets(self, frame: av.VideoFrame | None) -> None:
        """None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)
