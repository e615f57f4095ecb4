import pytest
import torch

from gnas.engine.average import WeightAverage
from tests.commands import stored, train


def test_the_average_is_exponential_once_it_has_warmed_up():
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    average, expected = WeightAverage(model, 0.5), model.weight.item()
    for step in range(20):
        model.weight.data.fill_(step**2)
        average.update(step)
        decay = min(0.5, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * step**2
    average.apply()
    assert model.weight.item() == pytest.approx(expected)
    assert list(average.state) == ["weight"]


def test_a_run_stores_its_average_and_finds_it_again_on_resuming(data, tmp_path):
    opts = ["SOLVER.AVERAGE_DECAY", 0.9, "MODEL.GNAS.GENOTYPE", "random", "SOLVER.WARMUP_ITERS", 0]
    opts += ["DATASETS.TEST", "night_rainy_train"]
    assert train(tmp_path, *opts) == 0
    weights, name = stored(tmp_path)["model"], "roi_heads.box_predictor.cls_score.weight"
    checkpoint = torch.load(next(tmp_path.glob("retrain/step_*.pth")))
    assert weights[name].equal(checkpoint["average"][name])
    assert not weights[name].equal(checkpoint["model"][name])

    (tmp_path / "model_final.pth").unlink()
    assert train(tmp_path, *opts, flags=["--resume"]) == 0
    torch.testing.assert_close(stored(tmp_path)["model"], weights, rtol=0, atol=0)
