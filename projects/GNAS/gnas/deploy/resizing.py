"""``gnas.data.transforms.resize`` in tensors. ONNX's own Resize cannot average over areas."""

import torch
from torch import Tensor, nn
from torch.onnx.operators import shape_as_tensor


class Resize(nn.Module):
    """[H, W, 3] uint8 → [3, H', W'] float, within one grey level of what OpenCV gives."""

    def __init__(self, short_side: int, max_side: int) -> None:
        super().__init__()
        self.short_side, self.max_side = short_side, max_side

    def forward(self, image: Tensor) -> Tensor:
        if not self.short_side:
            return image.permute(2, 0, 1).float()
        size = shape_as_tensor(image)[:2].double()
        limits = torch.tensor([self.short_side, self.max_side], dtype=torch.float64)
        scale = (limits / torch.stack([size.min(), size.max()])).min()
        height, width = (size * scale + 0.5).long().clamp(min=1).unbind()
        # Both passes read whole rows, which is what a runtime gathers fastest.
        rows = _resample(image.reshape(image.shape[0], -1), height)
        columns = rows.T.reshape(image.shape[1], -1)
        pixels = _resample(columns, width).T.reshape(3, height, width)  # type: ignore[call-overload]
        return (pixels + 0.5).floor()


def _resample(rows: Tensor, count: Tensor) -> Tensor:
    """[N, M] → [count, M]. Each new row is the mean over a window about its centre.

    A window as wide as the step averages areas. In enlarging it stays one row wide, and that is
    linear interpolation.
    """
    length = shape_as_tensor(rows)[0]
    step = length.double() / count.double()
    window = step.clamp(min=1)
    start = ((torch.arange(count).double() + 0.5) * step - window / 2)[:, None]  # type: ignore[call-overload]
    taps = ((start + window).ceil() - start.floor()).max().long()
    index = start.floor() + torch.arange(taps).double()
    overlap = torch.minimum(index + 1, start + window) - torch.maximum(index, start)
    weights = (overlap / window).float().relu()
    read = rows[torch.minimum(index.long().clamp(min=0), length - 1)]
    return (weights[:, None] @ read.float())[:, 0]
