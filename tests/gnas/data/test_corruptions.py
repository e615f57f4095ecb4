import colorsys
from collections import Counter
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from gnas.data import corruptions
from gnas.data.corruptions import FAMILIES, corrupt, divalign, physaug, weather

CASES = [(kind, severity) for kind in divalign.KINDS for severity in divalign.SEVERITIES]


def texture(height, width, seed=0, grain=4):
    coarse = default_rng(seed).integers(0, 256, (height // grain + 1, width // grain + 1, 3))
    return cv2.resize(coarse.astype(np.uint8), (width, height))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 999))
def test_a_view_is_seeded_new_and_of_the_images_size(height, width, seed):
    image = texture(height, width, seed)[:, ::-1]  # flipped, as the loader hands it over
    image.flags.writeable = False
    kinds = [partial(divalign.apply, kind, 1 + seed % 5) for kind in divalign.KINDS]
    for corruption in [*FAMILIES.values(), *kinds]:
        first, second = (corruption(image, default_rng(seed)) for _ in range(2))
        assert (first.shape, first.dtype) == (image.shape, np.uint8)
        assert np.array_equal(first, second)
        assert not np.shares_memory(first, image)


@pytest.mark.parametrize("family", FAMILIES)
def test_choosing_from_one_family_draws_nothing(family):
    image = texture(20, 30)
    alone = FAMILIES[family](image, default_rng(0))
    assert np.array_equal(corrupt(image, default_rng(0), [family]), alone)


def test_the_named_families_are_drawn_alike(monkeypatch):
    stand_ins = {name: lambda image, rng, name=name: name for name in FAMILIES}
    monkeypatch.setattr(corruptions, "FAMILIES", stand_ins)
    rng = default_rng(0)
    assert corrupt(None, rng) == "weather"
    drawn = Counter(corrupt(None, rng, ["divalign", "physaug", "physaug"]) for _ in range(900))
    assert drawn == pytest.approx({"divalign": 300, "physaug": 600}, abs=45)


def test_divalign_draws_each_of_16_kinds_at_five_severities(monkeypatch):
    monkeypatch.setattr(divalign, "apply", lambda kind, severity, *_: (kind, severity))
    rng = default_rng(0)
    drawn = {divalign.view(None, rng) for _ in range(1000)}
    assert drawn == set(CASES)
    assert len(drawn) == 16 * 5


@pytest.mark.parametrize("corruption", [*weather.SCENE, *weather.CAMERA])
def test_weather_changes_the_image_and_moves_nothing(corruption):
    image = np.full((120, 160, 3), 0.2, np.float32)
    image[40:60, 100:130] = 0.9
    view = corruption(image, 1.0, default_rng(0))
    background = corruption(np.full_like(image, 0.2), 1.0, default_rng(0))
    assert np.abs(view - image).max() > 0.1
    difference = (view - background).mean(2)
    centre = np.argwhere(difference > difference.max() / 2).mean(0)
    assert centre == pytest.approx([49.5, 114.5], abs=1)


def shift(image, view):
    """The (x, y) at which the two correlate best: the top of a parabola through three offsets."""
    a, b = (one.mean(2, np.float32) for one in (image, view))
    scores = cv2.matchTemplate(b, a[1:-1, 1:-1], cv2.TM_CCOEFF_NORMED)
    lines = scores[1], scores[:, 1]
    assert all(middle > max(before, after) for before, middle, after in lines)
    return [(after - before) / (2 * (2 * top - before - after)) for before, top, after in lines]


@pytest.mark.parametrize("kind", divalign.KINDS)
def test_divalign_changes_the_image_and_shifts_nothing(kind):
    # Sparse bright spots, which the absolute value of the high-pass leaves bright.
    image = (255 * (texture(360, 300, grain=8) / 255) ** 3).astype(np.uint8)
    for severity in 1, 3, 5:
        view = divalign.apply(kind, severity, image, default_rng(severity))
        assert np.abs(view.astype(int) - image).mean() > 0.3
        assert shift(image, view) == pytest.approx([0, 0], abs=0.25)


def test_physaug_shifts_nothing_on_average():
    image = np.zeros((9, 9, 3), np.uint8)
    image[4, 4] = 200
    rng = default_rng(0)
    total = sum(physaug.view(image, rng)[..., 0].astype(float) for _ in range(500))
    assert np.count_nonzero(total) == np.count_nonzero(total[3:6, 3:6]) == 9
    centre = (np.indices(total.shape) * total).sum((1, 2)) / total.sum()
    assert centre == pytest.approx([4, 4], abs=0.05)


@pytest.mark.parametrize("kind", ["glass blur", "elastic"])
@pytest.mark.parametrize("severity", divalign.SEVERITIES)
def test_no_pixel_is_carried_further_than_two(kind, severity):
    # Red and green say where a pixel came from, in quarters of a pixel.
    rows, columns = 4 * np.indices((64, 64), np.uint8)
    image = np.dstack([rows, columns, rows])
    moved = (divalign.apply(kind, severity, image, default_rng(0)).astype(int) - image) / 4
    assert 0.5 <= np.abs(moved).max() <= 2


@pytest.mark.parametrize("severity", divalign.SEVERITIES)
@pytest.mark.parametrize("level", [20, 128, 230])
def test_the_noise_tables_agree_with_drawing_the_noise(level, severity):
    x, rng = np.full((100, 100, 3), level / 255), default_rng(0)
    plain = {
        "Gaussian noise": lambda sigma: rng.normal(x, sigma),
        "speckle noise": lambda sigma: rng.normal(x, sigma * x),
        "shot noise": lambda photons: rng.poisson(photons * x) / photons,
        "impulse noise": lambda p: np.where(rng.random(x.shape) < p, rng.random(x.shape) < 0.5, x),
    }
    for kind, draw in plain.items():
        expected = (255 * draw(divalign.KINDS[kind][1][severity - 1]).clip(0, 1)).round()
        view = divalign.apply(kind, severity, np.full(x.shape, level, np.uint8), rng)
        ours, theirs = (np.bincount(v.astype(int).ravel(), minlength=256) for v in (view, expected))
        assert np.abs((ours - theirs).cumsum()).max() / x.size < 0.02, kind


@pytest.mark.parametrize("size", [(101, 64), (120, 75)])
def test_the_fourier_kinds_agree_with_the_full_transform(size):
    image = texture(*size)
    spectrum = np.fft.fft2(image, axes=(0, 1))
    cycles = np.hypot(*np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in size), indexing="ij"))
    inverse = partial(np.fft.ifft2, axes=(0, 1))
    expected = {
        "high-pass": abs(inverse(spectrum * (cycles[..., None] >= int(0.04 * size[0])))),
        "phase scaling": inverse(abs(spectrum) * np.exp(0.6j * np.angle(spectrum))).real,
    }
    for kind, plain in expected.items():
        assert np.abs(divalign.apply(kind, 4, image, None) - plain.clip(0, 255)).max() < 1, kind


def test_the_colour_kinds_agree_with_their_formulas():
    image = texture(12, 16)
    x = image / 255
    hsv = np.apply_along_axis(lambda rgb: colorsys.rgb_to_hsv(*rgb), 2, x)

    def rgb(hsv):
        return np.apply_along_axis(lambda pixel: colorsys.hsv_to_rgb(*pixel), 2, hsv.clip(0, 1))

    expected = {
        "brightness": rgb(np.add(hsv, (0, 0, 0.3))),
        "saturation": rgb(hsv * (1, 2, 1)),
        "contrast": x.mean((0, 1)) + 0.2 * (x - x.mean((0, 1))),
    }
    for kind, plain in expected.items():
        # A byte holds hue in steps of 2°.
        assert np.abs(divalign.apply(kind, 3, image, None) - 255 * plain).max() < 7, kind


@given(st.integers(0, 999))
def test_physaug_agrees_with_its_formula(seed):
    image, rng = texture(12, 16, seed), default_rng(seed)
    sigma = rng.uniform(0, 4)
    kernel = np.pad([[1]], 1) + sigma * rng.standard_normal((3, 3))
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "reflect")
    x = abs(sum(kernel[i, j] * padded[i : i + 12, j : j + 16] for i, j in np.ndindex(3, 3)))
    expected = 255 * (x - x.min((0, 1))) / np.ptp(x, (0, 1))
    assert np.abs(physaug.view(image, default_rng(seed)) - expected).max() < 0.51


def test_physaug_takes_a_flat_image():
    assert not physaug.view(np.full((8, 8, 3), 90, np.uint8), default_rng(0)).any()
