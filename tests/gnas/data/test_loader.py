from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnas import load_config
from gnas.data.images import list_images
from gnas.data.loader import EvaluationBatches, TrainingBatches, load
from gnas.data.sampling import rare_class_weights
from recipnorm.common.errors import UserError
from recipnorm.common.seeding import Order


@pytest.fixture
def records(tmp_path):
    """Black images of three sizes, each with one red box."""
    for i, (height, width) in enumerate([(64, 96), (90, 60), (64, 96), (40, 200)]):
        image = np.zeros((height, width, 3), np.uint8)
        image[10:30, 8:40] = (0, 0, 255)
        cv2.imwrite(str(tmp_path / f"{i}.png"), image)
    box = {"bbox": [8, 10, 40, 30], "bbox_mode": 0, "category_id": 2}
    return [record | {"annotations": [box]} for record in list_images(tmp_path)]


def batches(records, *opts, **options):
    return TrainingBatches(
        load_config("gnas_demo.yaml", ["SOLVER.IMS_PER_BATCH", 4, *opts]), records, [0], **options
    )


def test_boxes_follow_their_pixels_through_resizing_and_flips(records):
    lefts = set()
    for sample in [s for step in range(4) for s in batches(records)[step]]:
        rows, columns = (sample["image"][0] > 127).nonzero().T
        seen = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (sample["instances"].gt_boxes.tensor[0] - seen).abs().max() <= 1
        lefts.add(bool(columns.min() < sample["image"].shape[2] - columns.max()))
    assert lefts == {True, False}


def test_small_boxes_are_left_out_of_training(records):
    sample = batches(records[:1], "INPUT.MIN_BOX_AREA", 64 * 40 + 1)[0][0]
    assert len(sample["instances"]) == 0
    assert len(batches(records[:1], "INPUT.MIN_BOX_AREA", 64 * 40)[0][0]["instances"]) == 1


def test_a_batch_depends_on_its_step_alone(records):
    used, fresh = batches(records, paired=True), batches(records, paired=True)
    earlier = [used[step] for step in range(5)]
    for a, b in zip(used[5], fresh[5], strict=True):
        assert torch.equal(a["image"], b["image"])
    assert not torch.equal(earlier[0][-1]["image"], earlier[1][-1]["image"])


@pytest.mark.parametrize("adapting", [False, True])
def test_both_domains_have_the_same_sizes_and_so_the_same_padding(records, adapting):
    unlabelled = [{"file_name": record["file_name"]} for record in records[1:]] if adapting else ()
    batch = batches(records, paired=True, unlabelled=unlabelled)[0]
    sizes = [sample["image"].shape for sample in batch]
    assert sizes[:4] == sizes[4:]
    assert len(set(sizes)) == 3
    assert ["instances" in sample for sample in batch] == [True] * 4 + [not adapting] * 4


def test_evaluation_sees_each_image_once_and_pads_none(records):
    evaluation = EvaluationBatches(load_config("gnas_demo.yaml"), records)
    found = [evaluation[i] for i in range(len(evaluation))]
    assert sorted(s["image_id"] for b in found for s in b) == [r["image_id"] for r in records]
    assert [len({sample["image"].shape for sample in batch}) for batch in found] == [1, 1, 1]


def test_workers_give_the_same_batches_and_report_a_bad_image_in_one_line(records, tmp_path):
    source = batches(records)
    cfg = load_config("gnas_demo.yaml", ["MODEL.DEVICE", "cuda", "DATALOADER.NUM_WORKERS", 3])
    for step, batch in zip(range(3, 20), load(source, range(3, 20), cfg), strict=True):
        assert torch.equal(batch[1]["image"], source[step][1]["image"])
    (tmp_path / "0.png").write_text("gone")
    with pytest.raises(UserError, match=r"^\S*0\.png: [^\n]*$"):
        list(load(source, range(1), cfg))


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=30), st.integers(0, 5))
def test_an_epoch_has_each_image_in_proportion_to_its_weight(weights, epoch):
    weights, size = np.array(weights), len(weights)
    order = Order(weights, [0])
    counts = Counter(order[epoch * size + i] for i in range(size))
    for i, share in enumerate(size * weights / weights.sum()):
        assert abs(counts[i] - share) < 1 + 1e-9


def test_images_weigh_by_their_rarest_class():
    shown = [[0, 0], [0], [0, 1], []]
    records = [{"annotations": [{"category_id": c} for c in classes]} for classes in shown]
    assert rare_class_weights(records, 1) == pytest.approx([4 / 3, 4 / 3, 4, 1])
    assert rare_class_weights(records, 0) == pytest.approx([1, 1, 1, 1])
