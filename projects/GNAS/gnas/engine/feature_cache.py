"""A frozen ViT's tokens on disk: each image goes through it once, whatever the phase or epoch."""

import hashlib
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from gnas.modeling.backbone import below_fpn
from gnas.modeling.rcnn import has_second_domain
from gnas.modeling.vit import Encoder, ViTPyramid
from gnas.runtime import half_precision
from recipnorm.common.errors import UserError
from recipnorm.common.log import logger
from recipnorm.common.storage import load_tensors, save_tensors

FOLDER = ".token_cache"  # in OUTPUT_DIR, until the training ends
SPARE_BYTES = 10 << 30  # of the disk stay free, for checkpoints and for everyone else


class FeatureCache:
    """Tokens are filed under a hash of the ViT and the pixels, so none can be stale.

    A file that is damaged, or that there is no room for, only costs time.

    Args:
        twins: the second half of a batch is corrupted views, which never come again.
    """

    def __init__(self, folder: Path, twins: bool) -> None:
        self.folder, self.twins = folder, twins

    def __call__(self, encode: Encoder, images: Tensor) -> Tensor:
        # One by one, so that an image's tokens do not depend on which others were found.
        singles, kept = images.split(1), len(images) // 2 if self.twins else len(images)
        tokens = [self._tokens(encode, image) for image in singles[:kept]]
        return torch.cat([*tokens, *map(encode, singles[kept:])])

    def _tokens(self, encode: Encoder, image: Tensor) -> Tensor:
        path = self.folder / f"{_hash([image.movedim(1, 3)])}.pth"
        with suppress(UserError):
            return load_tensors(path)["tokens"].to(image.device)
        tokens = encode(image)
        with suppress(UserError, OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free > SPARE_BYTES:
                save_tensors({"tokens": tokens}, path)
        return tokens


def use_cache(model: nn.Module, cfg: CfgNode, epochs: float = 0) -> None:
    """Unless ``epochs`` repeat the images, only a folder that outlasts the run is worth it."""
    vit, timm = below_fpn(model.backbone), cfg.MODEL.TIMM
    if (
        isinstance(vit, ViTPyramid)
        and timm.CACHE
        and not vit.rank
        and (epochs > 1 or timm.CACHE_DIR)
    ):
        folder = Path(timm.CACHE_DIR or Path(cfg.OUTPUT_DIR, FOLDER)).expanduser()
        twins = model.training and has_second_domain(cfg) and not cfg.DATASETS.UNLABELLED
        weights = [*vit.timm.parameters(), *vit.timm.buffers()]
        settings = timm.NAME, vit.stride, cfg.INPUT.FORMAT, half_precision(cfg), model.device.type
        vit.cache = FeatureCache(folder / _hash(weights, str(settings)), twins)
        logger.info(f"Keeping the ViT's tokens in {folder}")


def remove_own_cache(cfg: CfgNode) -> None:
    shutil.rmtree(Path(cfg.OUTPUT_DIR, FOLDER), ignore_errors=True)


def _hash(tensors: Iterable[Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]
