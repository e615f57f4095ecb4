"""`gnas export`: a model as one ONNX file, which is written only once it has been checked."""

import copy
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import onnx
import torch
from detectron2.layers import Conv2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

import recipnorm
from gnas.deploy.agreement import OUTPUT_NAMES, check_export, sample_images
from gnas.deploy.detector import Detector
from gnas.deploy.graph import DetectorGraph
from gnas.deploy.operators import BicubicAsProducts, without_branches
from recipnorm.common.errors import UserError, format_error, is_out_of_memory
from recipnorm.common.files import check_overwrite
from recipnorm.common.storage import replacing

OPSET = 17


def export(
    model_path: Path,
    output: Path,
    threshold: float = 0.5,
    max_detections: int | None = None,
    overwrite: bool = False,
) -> str:
    """Returns a line that says how well ONNX Runtime agrees with PyTorch."""
    if (
        output.suffix.lower() != ".onnx"
        or output.is_dir()
        or output.resolve() == model_path.resolve()
    ):
        raise UserError(f"{output}: --output takes a file name that ends in .onnx, not the model's")
    check_overwrite(output, overwrite, _is_exported_detector)
    options: Any = {"threshold": threshold, "max_detections": max_detections}
    detector = Detector.load(model_path, device="cpu", mixed_precision=False, **options)
    with replacing(output) as file:
        try:
            exported = to_onnx(detector)
            verdict = check_export(exported, detector)
        except Exception as error:  # the tracer and ONNX Runtime raise many types
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"{model_path} cannot be exported: {format_error(error, 200)}"
            ) from None
        del exported.graph.output[len(OUTPUT_NAMES) :]
        file.write(exported.SerializeToString())
    return verdict


def _is_exported_detector(path: Path) -> bool:
    """By the metadata at the end of the file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**20))
        return bool(re.search(rb"\x0bclass_names\x12.*\x09threshold\x12", file.read(), re.DOTALL))


def to_onnx(detector: Detector) -> onnx.ModelProto:
    """The model, whose outputs are `OUTPUT_NAMES` and then the backbone's feature maps."""
    graph = DetectorGraph(copy.deepcopy(detector))
    fold_norms(graph)
    features = [f"features.{name}" for name in graph.model.backbone.output_shape()]
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in OUTPUT_NAMES}
    axes |= {name: {2: f"{name}.height", 3: f"{name}.width"} for name in features}
    buffer = BytesIO()
    # Tracing takes seconds where torch.export takes minutes. It warns of every shape that it
    # freezes; the check on other sizes shows that none matters.
    with (
        warnings.catch_warnings(action="ignore"),
        _discard_stdout(),
        torch.no_grad(),
        without_branches(OPSET),
        BicubicAsProducts(),
    ):
        torch.onnx.export(
            graph.eval(),
            (torch.from_numpy(sample_images(detector)[0]),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=[*OUTPUT_NAMES, *features],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
            # Otherwise equal tensors are merged, and the threshold could lose its name.
            keep_initializers_as_inputs=True,
        )
    exported = onnx.load_from_string(buffer.getvalue())
    del exported.graph.input[1:]
    exported.doc_string = " ".join(str(DetectorGraph.__doc__).split())
    threshold = detector.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    properties = {"class_names": json.dumps(detector.class_names), "threshold": str(threshold)}
    onnx.helper.set_model_props(exported, properties)
    return exported


@contextmanager
def _discard_stdout() -> Iterator[None]:
    """When tracing fails, torch's C++ code prints the whole graph to file descriptor 1."""
    saved_descriptor = os.dup(1)
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def fold_norms(model: nn.Module) -> None:
    """Take each norm that has running statistics into the convolution before it.

    The cells fold their own norms at inference. GroupNorm depends on the image, and stays.
    """
    recipnorm.to_batchnorm(model)
    for name, conv in list(model.named_modules()):
        if isinstance(conv, Conv2d) and hasattr(norm := conv.norm, "running_mean"):
            geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
            folded = Conv2d(
                conv.in_channels, conv.out_channels, *geometry, activation=conv.activation
            )
            statistics = norm.running_mean, norm.running_var, norm.eps
            folded.weight, folded.bias = fuse_conv_bn_weights(
                conv.weight.contiguous(), conv.bias, *statistics, norm.weight, norm.bias
            )
            model.set_submodule(name, folded)
