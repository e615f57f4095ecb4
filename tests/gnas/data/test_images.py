import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from gnas.data.files import BadFilesError
from gnas.data.images import as_rgb, hash_images, list_images
from recipnorm.common import images
from recipnorm.common.errors import UserError
from recipnorm.common.images import read_header, read_image
from tests.voc_files import exif, write

PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
PHOTO = Image.fromarray(PIXELS).resize((80, 48), Image.Resampling.BICUBIC)


def assert_reads_as(path, expected):
    image, header = read_image(path), read_header(path)
    assert image.dtype == np.uint8 and image.flags.c_contiguous
    assert image.shape == (header.height, header.width, 3) == np.shape(expected)
    assert np.abs(image.astype(int) - np.asarray(expected)).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    PHOTO.save(path := tmp_path / f"a.{suffix}", exif=exif(orientation))
    shown = PHOTO.copy()
    shown.info["exif"] = exif(orientation).tobytes()
    assert_reads_as(path, ImageOps.exif_transpose(shown))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("LA", "png"), ("P", "png"), ("RGB", "bmp")],
)
def test_any_colour_mode_becomes_rgb(tmp_path, mode, suffix):
    PHOTO.convert(mode).save(path := tmp_path / f"a.{suffix}")
    assert_reads_as(path, PHOTO.convert(mode).convert("RGB"))


def test_sixteen_bits_are_scaled_not_cut_off(tmp_path):
    grey = PHOTO.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert_reads_as(tmp_path / "a.png", grey.convert("RGB"))


def test_a_trailer_a_wrong_extension_or_unreadable_exif_does_no_harm(tmp_path):
    PHOTO.save(path := tmp_path / "a.jpg")
    assert_reads_as(write(path, path.read_bytes() + b"a phone's motion clip"), PHOTO)
    PHOTO.save(path, "PNG")
    assert_reads_as(path, PHOTO)
    for junk in (b"Exif\0\0nonsense", b"Exif\0\0II*\0", exif(0), exif(9)):
        PHOTO.save(path, exif=junk)
        assert_reads_as(path, PHOTO)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
@pytest.mark.parametrize("share", [0, 0.02, 0.9])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_that_was_cut_short_is_refused_from_its_header(tmp_path, suffix, share):
    PHOTO.save(path := tmp_path / f"a.{suffix}")
    write(path, path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"a\.{suffix}: (not a JPEG|the image is damaged)"):
        read_header(path)


def test_too_many_pixels_are_refused(tmp_path):
    Image.new("1", (images.MAX_PIXELS // 8_000 + 1, 8_000)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="more than 80,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_a_folder_is_listed_in_order_without_litter_or_loops(tmp_path):
    for name in ("b.JPG", "a/x.png", "b.png"):
        PHOTO.save(write(tmp_path / name, b""))
    for name in ("._b.JPG", "__MACOSX/b.jpg", "Thumbs.db", "notes.txt"):
        write(tmp_path / name, b"litter")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert list_images(tmp_path) == [
        {"file_name": str(tmp_path / name), "image_id": name, "height": 48, "width": 80}
        for name in ("a/x.png", "b.JPG", "b.png")
    ]


def test_a_folder_without_good_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        list_images(tmp_path)
    write(tmp_path / "a.jpg", b"")
    (tmp_path / "b.jpg").symlink_to("gone.jpg")
    with pytest.raises(BadFilesError) as caught:
        list_images(tmp_path)
    assert len(caught.value.problems) == 2


GREY = np.asarray(PHOTO.convert("L"))
GREY_RGB = np.dstack([GREY] * 3)


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high"),
    [
        ("png", "u2", 0, 4095),
        ("tif", "u2", 7000, 7255),
        ("tif", "u2", 29000, 31000),
        ("tif", "f4", 0, 1),
    ],
)
def test_undeclared_bit_depth_is_rejected_until_range_is_given(tmp_path, suffix, dtype, low, high):
    pixels = (low + GREY / 255 * (high - low)).astype(dtype)
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}")
    with pytest.raises(UserError, match=r"declares no bit depth.*INPUT\.PIXEL_RANGE"):
        read_image(path)
    with pytest.raises(UserError):
        as_rgb(pixels)
    assert np.array_equal(read_image(path, (low, high)), GREY_RGB)
    assert np.array_equal(as_rgb(pixels, (low, high)), GREY_RGB)


@given(bits=st.integers(9, 15), is_shifted=st.booleans())
def test_declared_bit_depth_scales_pixels(tmp_path_factory, bits, is_shifted):
    directory, chunks = tmp_path_factory.mktemp("depth"), PngImagePlugin.PngInfo()
    pixels = np.round(GREY / 255 * (2**bits - 1)).astype(np.uint16)
    chunks.add(b"sBIT", bytes([bits]))
    Image.fromarray(pixels << (16 - bits) * is_shifted).save(directory / "a.png", pnginfo=chunks)
    Image.fromarray(pixels).save(directory / "a.tif", tiffinfo={281: 2**bits - 1})
    for name in ("a.png", "a.tif"):
        np.testing.assert_allclose(read_image(directory / name), GREY_RGB, atol=1)


def test_avif_is_decoded(tmp_path):
    cv2.imwrite(path := tmp_path / "a.avif", np.asarray(PHOTO)[..., ::-1])
    assert_reads_as(path, PHOTO)
    with pytest.raises(UserError, match="damaged"):
        read_header(write(path, path.read_bytes()[:-50]))


@pytest.mark.parametrize("replacement", [b"", bytes(400)], ids=["gap", "zeros"])
def test_corrupt_jpeg_data_is_rejected(tmp_path, replacement):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg")
    data = path.read_bytes()
    with pytest.raises(UserError, match=r"a\.jpg: the image is damaged"):
        read_image(write(path, data[:1500] + replacement + data[1900:]))


@pytest.mark.parametrize("padding", [b"\1" * 12, bytes(500)])
def test_jpeg_padding_before_end_marker_is_accepted(tmp_path, padding):
    PHOTO.save(path := tmp_path / "a.jpg")
    assert_reads_as(write(path, path.read_bytes()[:-2] + padding + b"\xff\xd9"), PHOTO)


def test_hash_images_depends_on_pixels_only(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    PHOTO.save(tmp_path / "b.bmp")
    changed = PHOTO.copy()
    changed.putpixel((40, 40), (1, 2, 3))
    changed.save(tmp_path / "c.bmp")
    first, lossless_copy, other = hash_images(list_images(tmp_path))
    assert first == lossless_copy != other


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rgb_float_tiff_is_read_with_pixel_range(tmp_path, dtype):
    pixels = (np.asarray(PHOTO)[..., ::-1] / 255).astype(dtype)
    cv2.imwrite(path := tmp_path / "a.tif", pixels, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert np.array_equal(read_image(path, (0, 1)), PHOTO)


def test_default_max_sample_value_declares_no_bit_depth(tmp_path):
    Image.fromarray(GREY.astype("u2") * 15).save(tmp_path / "a.tif", tiffinfo={281: 65535})
    with pytest.raises(UserError, match="declares no bit depth"):
        read_image(tmp_path / "a.tif")
