import pytest
import torch

from gnas.engine import feature_cache
from gnas.modeling.vit import ViTPyramid
from tests.commands import results_of, stored, train

VIT = [
    *("MODEL.BACKBONE.NAME", "build_timm_fpn_backbone", "MODEL.TIMM.NAME", "test_vit"),
    *("MODEL.TIMM.WEIGHTS", "", "MODEL.GNAS.GENOTYPE", "random", "MODEL.TIMM.DROPOUT", 0.1),
    *("DATASETS.TEST", "night_rainy_train"),
]


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each call of the ViT."""
    calls, encode = [], ViTPyramid.encode
    monkeypatch.setattr(ViTPyramid, "encode", lambda vit, x: calls.append(len(x)) or encode(vit, x))
    monkeypatch.setattr("gnas.engine.publishing.write_report", lambda *_: None)
    monkeypatch.setattr(feature_cache, "SPARE_BYTES", 0)
    return calls


def test_a_shared_cache_spares_the_vit_and_changes_no_result(data, tmp_path, encoded):
    def run(name, *opts):
        encoded.clear()
        assert train(tmp_path / name, *VIT, *opts) == 0
        return sum(encoded), stored(tmp_path / name)["model"], results_of(tmp_path / name)

    shared = ["MODEL.TIMM.CACHE", True, "MODEL.TIMM.CACHE_DIR", tmp_path / "tokens"]
    images, weights, results = run("plain")
    run("cold", *shared)
    next((tmp_path / "tokens").glob("*/*.pth")).write_bytes(b"damaged")
    again, cached_weights, cached_results = run("warm", *shared)
    assert again == 1
    torch.testing.assert_close(cached_weights, weights, rtol=0, atol=0)
    assert cached_results == results
    assert run("another_vit", *shared, "SEED", 1)[0] >= images - 2  # an image may come twice


def test_a_runs_own_cache_goes_when_the_run_ends(data, tmp_path, encoded, monkeypatch):
    saved, save = [], feature_cache.save_tensors
    monkeypatch.setattr(feature_cache, "save_tensors", lambda *a: saved.append(a[1]) or save(*a))
    opts = [
        *VIT,
        "MODEL.TIMM.CACHE",
        True,
        "MODEL.CONSISTENCY.WEIGHT",
        1,
        "INPUT.RANDOM_FLIP",
        "none",
    ]
    opts += ["DATASETS.TRAIN", "night_rainy_train"]
    assert train(tmp_path / "short", *opts, "SOLVER.MAX_ITER", 1) == 0
    assert not saved
    images = results_of(tmp_path / "short")["domains"]["night_rainy"]["images"]
    assert train(tmp_path, *opts, "SOLVER.MAX_ITER", images) == 0
    assert len(saved) == images  # two epochs, and none of the twins
    assert all(tmp_path in path.parents and not path.parent.exists() for path in saved)


def test_a_full_disk_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "SPARE_BYTES", 1 << 62)
    images = torch.randn(2, 3, 4, 4)
    assert feature_cache.FeatureCache(tmp_path, twins=False)(torch.neg, images).equal(-images)
    assert not list(tmp_path.iterdir())
