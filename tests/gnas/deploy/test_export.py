import json
import os
import re
from io import BytesIO

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.modeling import build_model

from gnas import Detections, Detector, UserError, load_config
from gnas.cli import main
from gnas.config import PACKAGED
from gnas.data.transforms import resize
from gnas.deploy import export
from gnas.deploy.agreement import ExportedDetector, check_export, explained
from gnas.deploy.resizing import Resize
from gnas.modeling.box_head import cell_kinds, with_genotype
from gnas.modeling.norms import TWO_DOMAIN_NORMS
from gnas.nas.operations import OPERATIONS
from tests.detectors import small_vit

SMALL = [
    *("MODEL.DEVICE", "cpu", "SOLVER.AMP.ENABLED", False, "INPUT.MIN_SIZE_TEST", 96),
    *("MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.WIDTH_PER_GROUP", 2),
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8),
    *("MODEL.FPN.OUT_CHANNELS", 32, "MODEL.GNAS.CHANNELS", 4, "MODEL.ROI_BOX_HEAD.FC_DIM", 32),
    *("MODEL.RPN.PRE_NMS_TOPK_TEST", 40, "MODEL.RPN.POST_NMS_TOPK_TEST", 60),
]
ONE_WIDE_STAGE = [
    *("MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.STEM_OUT_CHANNELS", 64),
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 64, "MODEL.RESNETS.OUT_FEATURES", ["res2"]),
    *("MODEL.FPN.IN_FEATURES", ["res2"], "MODEL.RPN.IN_FEATURES", ["p2"]),
    *("MODEL.ROI_HEADS.IN_FEATURES", ["p2"], "MODEL.ANCHOR_GENERATOR.SIZES", [[24]]),
]
# Every operation, on an edge from the cell's inputs and so with either stride.
BRANCHES = [[name, i % 2] for i, name in enumerate([*OPERATIONS, "skip_connect"][-8:])]
NODES = [BRANCHES[i : i + 2] for i in range(0, 8, 2)]


def random_detector(name, *opts):
    """With statistics and predictions that are far from their neutral starting values."""
    cfg = load_config(name, [*SMALL, *small_vit(name), *opts])
    torch.manual_seed(0)
    model = build_model(with_genotype(cfg, dict.fromkeys(cell_kinds(cfg), NODES))).eval()
    for key, value in model.state_dict().items():
        if "running_covariance" in key:
            value.add_(0.01).mul_(torch.rand(len(value), 1, 1) + 0.5)
        elif "norm" in key and value.is_floating_point():
            value.uniform_(*((-0.2, 0.2) if re.search("mean|centre|bias", key) else (0.5, 1)))
        elif "cls_score" in key or "bbox_pred" in key or "rpn_head.anchor_deltas" in key:
            value.normal_(0, 0.02)
    return Detector(cfg, model, "abcdefg")


def architectures():
    """One packaged config for each model that they describe."""
    found = {}
    for path in sorted(PACKAGED.glob("*.yaml")):
        found.setdefault(str(with_genotype(load_config(path), None).MODEL), path.name)
    return list(found.values())


@pytest.fixture(scope="module")
def exported(detector):
    return export.to_onnx(detector)


@pytest.mark.parametrize("name", architectures())
def test_every_packaged_config_is_exported_with_its_norms_folded(name):
    # Whitening takes channels in groups of up to 64.
    whitens = load_config(name).MODEL.RESNETS.VARIANT in ("SW", "IterNorm")
    detector = random_detector(name, *(ONE_WIDE_STAGE if whitens else ()))
    exported = export.to_onnx(detector)
    assert "of their 0 " not in check_export(exported, detector)
    operators = {node.op_type for node in exported.graph.node}
    assert "If" not in operators
    # IBN's BatchNorm covers only half of its convolution.
    assert ("BatchNormalization" in operators) == name.startswith("ibn")


@pytest.mark.parametrize(
    "opts",
    [
        ["MODEL.TIMM.STRIDE", 12, "MODEL.TIMM.LORA_RANK", 2],
        ["MODEL.TIMM.NAME", "test_efficientnet", "MODEL.RESNETS.NORM", "RN"],
    ],
)
def test_other_timm_backbones_are_exported(opts):
    detector = random_detector("gnas_robust_mini.yaml", *opts)
    assert "of their 0 " not in check_export(export.to_onnx(detector), detector)


@pytest.mark.parametrize("size", [(3, 20), (7, 7), (30, 5)])
def test_the_exported_resize_of_positions_is_torchs(size):
    x, options = torch.randn(1, 2, 7, 9), {"size": size, "mode": "bicubic", "antialias": True}
    with export.BicubicAsProducts():
        ours = torch.nn.functional.interpolate(x, **options)
    torch.testing.assert_close(ours, torch.nn.functional.interpolate(x, **options))


@pytest.mark.parametrize("norm", ["BN", "FrozenBN", "FrozenStatsBN", *TWO_DOMAIN_NORMS])
def test_folding_a_norm_keeps_the_features(norm):
    backbone = random_detector(
        "gnas_demo.yaml", "MODEL.RESNETS.NORM", norm
    ).model.backbone.bottom_up
    x = torch.randn(1, 3, 32, 32)
    expected = backbone(x)["res3"]
    export.fold_norms(backbone)
    assert not list(backbone.buffers())
    torch.testing.assert_close(
        backbone(x)["res3"], expected, atol=1e-5 * expected.max().item(), rtol=0
    )


def test_an_image_without_proposals_has_no_detections(pixels):
    detector = random_detector("gnas_demo.yaml", "INPUT.FORMAT", "BGR")
    exported = export.to_onnx(detector)
    check_export(exported, detector)
    detector.model.proposal_generator.min_box_size = 1000.0
    assert ExportedDetector(export.to_onnx(detector))(pixels).boxes.shape == (0, 4)


def test_roi_heads_of_another_kind_are_refused():
    opts = ["MODEL.ROI_HEADS.NAME", "Res5ROIHeads", "MODEL.ROI_HEADS.IN_FEATURES", ["p4"]]
    with pytest.raises(UserError, match="standard ROI heads"):
        export.to_onnx(random_detector("faster_rcnn.yaml", *opts, "MODEL.RESNETS.NORM", "BN"))


def test_the_file_carries_its_classes_and_threshold(model_path, detector, pixels, tmp_path):
    found = detector(pixels)
    options = ["--output", str(tmp_path / "a.onnx"), "--threshold", str(found.scores[2:4].mean())]
    assert main(["export", str(model_path), *options]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    boxes, scores, classes = session.run(None, {"image": pixels})
    assert [names[index] for index in classes] == found.labels[:3]
    np.testing.assert_allclose(boxes, found.boxes[:3], atol=0.01)
    np.testing.assert_allclose(scores, found.scores[:3], atol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (901, 7), (1080, 1920)])
def test_any_size_gives_boxes_inside_the_image(exported, size):
    boxes = ExportedDetector(exported)(np.zeros((*size, 3), np.uint8)).boxes
    assert (boxes >= 0).all() and (boxes <= size[::-1] * 2).all()


@pytest.mark.filterwarnings("ignore")
def test_resizing_is_opencvs():
    rng, file = np.random.default_rng(0), BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "dynamo": False}
    torch.onnx.export(Resize(48, 80), (torch.zeros(9, 7, 3, dtype=torch.uint8),), file, **options)
    session = onnxruntime.InferenceSession(file.getvalue())
    for size in [(1, 1), (48, 60), (96, 120), (3, 500), *rng.integers(2, 300, (60, 2))]:
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        [resized] = session.run(None, {"x": image})
        np.testing.assert_allclose(resized.transpose(1, 2, 0), resize(image, 48, 80), atol=1)


def test_a_file_that_disagrees_is_not_written(model_path, exported, tmp_path, monkeypatch):
    wrong = onnx.load_from_string(exported.SerializeToString())
    [bias] = [tensor for tensor in wrong.graph.initializer if "bbox_pred.bias" in tensor.name]
    bias.raw_data = (onnx.numpy_helper.to_array(bias) + 0.2).tobytes()
    monkeypatch.setattr(export, "to_onnx", lambda detector: wrong)
    with pytest.raises(UserError, match="agree on only"):
        export.export(model_path, tmp_path / "a.onnx")
    with pytest.raises(UserError, match=r"ends in \.onnx"):
        export.export(model_path, tmp_path / "model_final.pth")
    assert not list(tmp_path.iterdir())


def test_only_a_tie_excuses_a_difference():
    def found(*rows):
        boxes = np.array([[x, 0, x + 10, 10] for x, _ in rows], np.float32)
        return Detections(
            boxes, np.array([s for _, s in rows]), np.zeros(len(rows)), [""] * len(rows)
        )

    theirs = found((0, 0.9), (50, 0.8), (100, 0.3))
    ours = found((0, 0.9), (52, 0.8), (52, 0.7), (200, 0.8), (200, 0.3))
    assert explained(ours, theirs).tolist() == [True, True, False, False, True]


def test_check_rejects_features_frozen_at_traced_shape():
    detector = random_detector("gnas_demo.yaml")

    def scale_by_shape(_, inputs, output):
        return output * (1 + 0.01 * int(output.shape[2]) / int(output.shape[3]))

    detector.model.backbone.fpn_output2.register_forward_hook(scale_by_shape)
    with pytest.raises(UserError, match=r"backbone's p2 is .* off for an image"):
        check_export(export.to_onnx(detector), detector)


def test_export_reports_tracer_failure_in_one_line(model_path, tmp_path, monkeypatch, capfd):
    def fail(*_, **__):
        os.write(1, b"graph dump\n")
        raise RuntimeError("error\n" * 999)

    monkeypatch.setattr(torch.onnx, "export", fail)
    assert main(["export", str(model_path), "--output", str(tmp_path / "a.onnx")]) == 1
    assert len("".join(capfd.readouterr()).splitlines()) == 1 and not list(tmp_path.iterdir())


def test_export_overwrites_only_own_file_when_asked(model_path, pixels, tmp_path):
    path = tmp_path / "a.onnx"
    command = ["export", str(model_path), "--output", str(path), "--threshold", "0"]
    assert [main(command), main(command)] == [0, 1]
    assert main([*command, "--overwrite", "--max-detections", "2"]) == 0
    assert [len(y) for y in onnxruntime.InferenceSession(path).run(None, {"image": pixels})] == [
        2
    ] * 3
    path.write_text("another model")
    assert main([*command, "--overwrite"]) == 1 and path.read_text() == "another model"
