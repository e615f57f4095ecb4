"""The GPU against the CPU, which the other tests hold to the equations."""

import copy
import json

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes

import gnas
import recipnorm
from gnas.config import PACKAGED
from gnas.engine.phase import PhaseTrainer
from gnas.modeling.pooler import MatrixROIPooler
from gnas.nas.genotype import random_genotype
from gnas.nas.network import CellNetwork
from recipnorm.adaptation.settings import METHOD_NAMES
from tests.commands import results_of, stored, train
from tests.detectors import RESNET_18, SMALL, batch, losses_of, small_vit
from tests.recipnorm.adaptation import domain_files
from tests.runs import interrupt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HALVES = [torch.bfloat16, torch.float16]
GENOTYPES = pytest.mark.parametrize("genotype", [None, random_genotype(0)], ids=["search", "fixed"])


@pytest.fixture(params=HALVES, ids=str)
def half(request, monkeypatch):
    """Mixed precision on a newer GPU, and on an older one."""
    native = request.param == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: native)
    return request.param


def outcome(module, x, device, dtype=torch.float64, half=None):
    """A training pass's output, gradients and statistics, and then the output at inference."""
    module, x = copy.deepcopy(module).to(device, dtype), x.to(device, dtype).requires_grad_()
    with torch.autocast(device, half, enabled=half is not None):
        y, later = module(x), module.eval()(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    gradients = torch.autograd.grad(y, [x, *module.parameters()], dy)
    return [z.detach().cpu().double() for z in (y, *gradients, *module.buffers(), later)]


def error(found, exact):
    found, exact = (torch.cat([z.flatten() for z in part]) for part in (found, exact))
    return (found - exact).norm() / exact.norm()


def head(side, genotype, rois=24):
    torch.manual_seed(0)
    network = CellNetwork(8, side, 12, [("normal", 4), ("reduction", 8)], genotype)
    return network, torch.randn(rois, 8, side, side)


@GENOTYPES
@pytest.mark.parametrize(("side", "rois"), [(4, 3), (7, 24), (7, 256), (14, 24)])
def test_the_head_is_the_cpus(side, rois, genotype):
    network, x = head(side, genotype, rois)
    torch.testing.assert_close(outcome(network, x, "cuda"), outcome(network, x, "cpu"))


@GENOTYPES
def test_the_head_in_16_bits_follows_float64(genotype, half):
    network, x = head(7, genotype)
    found, exact = outcome(network, x, "cuda", torch.float32, half), outcome(network, x, "cpu")
    assert error(found[:1], exact[:1]) < 0.03
    assert error(found, exact) < 0.25  # rounding flips some ReLUs and maxima


@pytest.mark.parametrize("name", recipnorm.NORMS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_norm_is_the_cpus_in_every_precision(name, layout):
    torch.manual_seed(0)
    layer = recipnorm.get_norm(name, 8)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, 0.55, 0.95)
    x = (torch.randn(6, 8, 5, 7) + torch.randn(6, 8, 1, 1)).contiguous(memory_format=layout)
    exact = outcome(layer, x, "cpu")
    torch.testing.assert_close(outcome(layer, x, "cuda"), exact)
    for dtype in HALVES:
        with layer.register_forward_pre_hook(lambda _, inputs, to=dtype: inputs[0].to(to)):
            assert error(outcome(layer, x, "cuda", torch.float32, dtype), exact) < 0.02


def test_roialign_is_the_cpus_whatever_the_features_precision(half):
    torch.manual_seed(0)
    pooler = MatrixROIPooler(7, [1 / 4, 1 / 8], 0, "ROIAlignV2")
    levels = [torch.randn(1, 4, side, side).to(half) for side in (256, 128)]
    boxes = Boxes((500 * torch.rand(20, 2, 2)).cumsum(1).flatten(1))
    with torch.autocast("cuda", half):
        pooled = pooler([level.cuda() for level in levels], [boxes.to("cuda")])
    torch.testing.assert_close(pooled.cpu(), pooler(levels, [boxes]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("path", sorted(PACKAGED.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_learns_and_detects_in_16_bits(path, half):
    torch.manual_seed(0)
    opts = [*SMALL, *RESNET_18, *small_vit(path), "MODEL.DEVICE", "cuda"]
    model = build_model(gnas.load_config(path.name, opts))
    with torch.autocast("cuda", half):
        loss = sum(losses_of(model, batch(objects=1)).values())
    loss.backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    with torch.inference_mode(), torch.autocast("cuda", half):
        assert model.eval()(batch(objects=0))[0]["instances"].scores.dtype == torch.float32


@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_job_resumes_on_either_device(first, then, half, data, tmp_path, monkeypatch):
    def crash(trainer: PhaseTrainer):
        raise RuntimeError("crash")

    opts = ["SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.AVERAGE_DECAY", 0.9, "MODEL.RESNETS.NORM", "RN"]
    interrupt(monkeypatch, "retrain", 2, crash)
    with pytest.raises(RuntimeError, match="crash"):
        train(tmp_path, *opts, "MODEL.DEVICE", first)
    assert train(tmp_path, *opts, "MODEL.DEVICE", then, flags=["--resume"]) == 0
    lines = (tmp_path / "retrain/metrics.json").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in lines] == [1, 2, 3]
    assert all(x.is_cpu and x.isfinite().all() for x in stored(tmp_path)["model"].values())
    assert len(results_of(tmp_path)["domains"]) == 5
    assert (tmp_path / "report.html").exists()


def test_a_model_finds_the_same_on_both_devices(finished_run, scenes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    photo = min(scenes.rglob("*.jpg"))
    options = {"threshold": 0, "mixed_precision": False}
    found, expected = (
        gnas.Detector.load(finished_run / "model_final.pth", device=device, **options)(photo)
        for device in ("cuda", "cpu")
    )
    assert len(found) and found.labels[:5] == expected.labels[:5]
    np.testing.assert_allclose(found.boxes[:5], expected.boxes[:5], atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_classifier_adapts_with_every_method(method, half, tmp_path):
    domain_files.write_domain(tmp_path / "day")
    domain_files.write_domain(tmp_path / "night", 0.4)
    folder = tmp_path / "run"
    assert domain_files.train(tmp_path, folder, "--method", method, "--device", "cuda") == 0
    assert all(x.is_cpu and x.isfinite().all() for x in stored(folder)["model"].values())
