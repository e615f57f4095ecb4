"""Whether an exported model detects what the PyTorch model does."""

import copy
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from torchvision.ops import box_iou

from gnas.data.transforms import inference_input, resize
from gnas.deploy.detector import Detections, Detector
from recipnorm.common.errors import UserError

BOX_TOLERANCE = 0.1  # pixels
SCORE_TOLERANCE = 1e-3
FEATURE_TOLERANCE = 1e-3  # of a feature map's norm
OUTPUT_NAMES = ["boxes", "scores", "classes"]
TIE = 1e-5
# Proposals can tie as well, and then a few detections differ in ways that no output explains.
MIN_AGREEMENT = 0.95


class ExportedDetector:
    """An exported model in ONNX Runtime, with as many threads as PyTorch has."""

    def __init__(self, exported: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised too
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(
            exported.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def __call__(self, image: np.ndarray) -> Detections:
        boxes, scores, classes = self.session.run(OUTPUT_NAMES, {"image": image})
        return Detections(boxes, scores, classes, list(map(str, classes)))


def check_export(exported: onnx.ModelProto, detector: Detector) -> str:
    """Compare both on made-up images. Returns the result in words, or raises a UserError."""
    onnx.checker.check_model(exported)
    ExportedDetector(exported)(np.zeros((1, 1, 3), np.uint8))

    # A good model finds nothing in made-up images, so both are compared without their threshold.
    exported, detector = copy.deepcopy(exported), copy.deepcopy(detector)
    detector.model.get_submodule("roi_heads.box_predictor").test_score_thresh = 0.0  # type: ignore[assignment]
    [threshold] = [tensor for tensor in exported.graph.initializer if tensor.name == "threshold"]
    threshold.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.float32), threshold.name))
    runtime = ExportedDetector(exported)

    images = sample_images(detector)
    for image in images:
        _check_features(runtime, detector, image)
    pairs = [(detector(image), runtime(image)) for image in images]
    agreed = np.concatenate([explained(*pair) for a, b in pairs for pair in ((a, b), (b, a))])
    if len(agreed) and agreed.mean() < MIN_AGREEMENT:
        raise UserError(
            f"ONNX Runtime and PyTorch agree on only {agreed.mean():.0%} of the detections, "
            "so nothing was written: the model has a part that cannot be traced"
        )
    return (
        f"ONNX Runtime and PyTorch agree on {agreed.sum():,} of their {len(agreed):,} detections "
        f"in {len(images)} made-up images, within {BOX_TOLERANCE} px and {SCORE_TOLERANCE} in score"
    )


def _check_features(runtime: ExportedDetector, detector: Detector, image: np.ndarray) -> None:
    """Tracing can freeze a value that depends on the input's shape. Detections may not show it."""
    model: Any = detector.model
    with torch.inference_mode():
        inputs = model.preprocess_image([inference_input(image, detector.cfg.INPUT)])
        features = model.backbone(inputs.tensor)
    outputs = runtime.session.run(None, {"image": image})[len(OUTPUT_NAMES) :]
    for (name, tensor), actual in zip(features.items(), outputs, strict=True):
        expected, error = tensor.numpy(), np.inf
        if actual.shape == expected.shape:
            error = float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-12))
        if not error <= FEATURE_TOLERANCE:
            raise UserError(
                f"the exported backbone's {name} is {error:.1%} off for an image of "
                f"{image.shape[1]}x{image.shape[0]}, so nothing was written: the backbone depends "
                "on the image size in a way that cannot be traced"
            )


def explained(ours: Detections, theirs: Detections) -> np.ndarray:
    """For each of our detections: whether they have it too, or lost it to one of equal score."""
    if not len(theirs):
        return np.zeros(len(ours), bool)
    same_class = ours.classes[:, None] == theirs.classes
    gap = np.abs(ours.scores[:, None] - theirs.scores)
    same_box = np.abs(ours.boxes[:, None] - theirs.boxes).max(2) <= BOX_TOLERANCE
    twin = (same_class & same_box & (gap <= SCORE_TOLERANCE)).any(1)
    if not twin.any():  # ties excuse some differences, never all
        return twin
    overlaps = box_iou(torch.tensor(ours.boxes), torch.tensor(theirs.boxes)).numpy() > 0.3
    suppressed = (same_class & overlaps & (gap <= TIE)).any(1)
    cut_off = gap[:, -1] <= TIE
    return twin | suppressed | cut_off


def sample_images(detector: Detector) -> list[np.ndarray]:
    """Blotches of colour: wide, tall, and at twice the size that the model works at.

    At these sizes both runtimes resize to the very same pixels, so the tolerances can be tight.
    """
    settings, rng = detector.cfg.INPUT, np.random.default_rng(0)
    images = []
    for height, width, factor in ((270, 480, 1), (410, 300, 1), (330, 370, 2)):
        blank = np.zeros((height, width), np.uint8)
        size = resize(blank, settings.MIN_SIZE_TEST, settings.MAX_SIZE_TEST).shape[::-1]
        layers = [cv2.resize(rng.uniform(0, 255, (n, n, 3)), size) for n in (5, 17, 90)]
        image = (1.8 * np.mean(layers, axis=0) - 102).clip(0, 255).astype(np.uint8)
        images.append(image.repeat(factor, axis=0).repeat(factor, axis=1))
    return images
