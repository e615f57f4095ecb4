from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnas.deploy.video import Frame, Video, writing_video
from recipnorm.common.errors import UserError
from tests.voc_files import write

PIXELS = np.zeros((32, 48, 3), np.uint8)
PIXELS[:16, :16] = 200, 60, 30


def encode_video(path, frames, configure=lambda stream: None, container_format=None, codec="h264"):
    with av.open(path, "w", format=container_format) as container:
        stream = container.add_stream(codec, 30, {"g": "5"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        configure(stream)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def read_video(path):
    with closing(Video(path)) as video:
        return list(video), video.error


def assert_similar(actual, expected):
    assert actual.shape == expected.shape and np.abs(actual.astype(int) - expected).mean() < 4


@settings(max_examples=15)
@given(
    durations=st.lists(st.floats(0.001, 3), min_size=1, max_size=12),
    rate=st.sampled_from([Fraction(119947, 1000), Fraction(30000, 1001), Fraction(1, 5)]),
)
def test_writer_keeps_timestamps_in_h264(tmp_path_factory, durations, rate):
    path, times = tmp_path_factory.mktemp("video") / "a.mp4", np.cumsum([0, *durations]).tolist()
    with writing_video(path, rate) as append:
        for time, duration in zip(times, durations, strict=False):
            append(Frame(PIXELS[:31, :47], time, duration))
    with av.open(path) as container:
        [stream], frames = container.streams, list(container.decode())
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert container.duration / av.time_base == pytest.approx(times[-1], abs=0.002)
    assert [frame.time for frame in frames] == pytest.approx(times[:-1], abs=1e-4)
    assert_similar(frames[0].to_ndarray(format="rgb24"), PIXELS)
    assert [frame.time for frame in read_video(path)[0]] == pytest.approx(times[:-1], abs=1e-4)


def test_reader_applies_pixel_aspect_ratio(tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    [frame], _ = read_video(encode_video(tmp_path / "a.mp4", [PIXELS], configure))
    assert_similar(frame.pixels, PIXELS.repeat(2, axis=1))


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ((-1, 0, 0, 1), PIXELS[:, ::-1]),
        ((1, 0, 0, -1), PIXELS[::-1]),
        ((0, 1, -1, 0), np.rot90(PIXELS, -1)),  # a phone held upright
        ((0, -1, 1, 0), np.rot90(PIXELS)),
        ((0, 1, 1, 0), PIXELS.transpose(1, 0, 2)),
    ],
)
def test_reader_applies_display_matrix(tmp_path, matrix, expected):
    def encode_matrix(a, b, c, d):
        return (np.array([a, b, 0, c, d, 0, 0, 0, 2**14]) << 16).astype(">i4").tobytes()

    path = encode_video(tmp_path / "a.mp4", [PIXELS])
    start, _, end = path.read_bytes().rpartition(encode_matrix(1, 0, 0, 1))  # the track header's
    [frame], _ = read_video(write(path, start + encode_matrix(*matrix) + end))
    assert_similar(frame.pixels, expected)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_reader_reports_hole_and_continues(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    path = encode_video(tmp_path / f"a.{suffix}", noise)
    frames, error = read_video(path)
    assert (len(frames), error) == (40, "")
    data = bytearray(path.read_bytes())
    start, length = len(data) // 3, len(data) // 8
    data[start : start + length] = bytes(length)
    frames, error = read_video(write(path, bytes(data)))
    assert error and 20 < len(frames) < 40


def test_reader_rejects_text_file(tmp_path):
    with pytest.raises(UserError, match="not a video"):
        Video(write(tmp_path / "a.nfo", "notes\n" * 999))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "h264") for suffix in ("mov", "avi", "flv", "m2ts", "h264")),
        *((suffix, "mpeg2video") for suffix in ("mpg", "vob", "mxf")),
        ("wmv", "wmv2"),
        ("3gp", "mpeg4"),
    ],
)
def test_reader_decodes_every_frame_of_container(tmp_path, suffix, codec):
    frames, error = read_video(encode_video(tmp_path / f"a.{suffix}", [PIXELS] * 25, codec=codec))
    assert (len(frames), error) == (25, "")
    assert frames[-1].time == pytest.approx(24 / 30, abs=0.04)


def test_reader_accepts_metadata_that_is_not_utf8(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [PIXELS])
    assert b"Lavf" in path.read_bytes()
    assert len(read_video(write(path, path.read_bytes().replace(b"Lavf", b"caf\xe9")))[0]) == 1
