"""The keys that this project adds to Detectron2's config."""

from detectron2.config import CfgNode

import gnas.modeling  # noqa: F401  (fills Detectron2's registries)


def add_gnas_config(cfg: CfgNode) -> None:
    """Add our keys to a config from ``get_cfg()``. Detectron2's own keys keep their values."""
    cfg.SEARCH = CfgNode()
    # Steps of one search. SOLVER.STEPS is stretched to this length.
    cfg.SEARCH.MAX_ITER = 58188
    # How often search and retrain alternate. A later search continues from the last detector.
    cfg.SEARCH.ROUNDS = 1
    # The short side and the longest long side of a search's images. Empty: as in the retrain.
    cfg.SEARCH.IMAGE_SIZE = ()

    cfg.MODEL.GNAS = CfgNode()
    # C: the stem has 3C channels, the normal cell's nodes C and the reduction cell's 2C.
    cfg.MODEL.GNAS.CHANNELS = 36
    # A JSON file, or "random", which SEED draws: both skip the search. "search" always searches.
    # "" searches too, unless MODEL.WEIGHTS is a detector with this head: then its cells are kept.
    cfg.MODEL.GNAS.GENOTYPE = ""
    cfg.MODEL.GNAS.AUTHORS_HEAD = CfgNode()
    # Of the first cell's nodes in AuthorsCellHead. The second cell's have twice as many.
    cfg.MODEL.GNAS.AUTHORS_HEAD.NODE_CHANNELS = 128
    cfg.MODEL.GNAS.AUTHORS_HEAD.CONV_BIAS = False

    # A name in BOX_PREDICTOR_REGISTRY, for GNASROIHeads.
    cfg.MODEL.ROI_BOX_HEAD.PREDICTOR = "GLossPredictor"
    cfg.MODEL.G_LOSS = CfgNode()
    # λ. At 0 the predictor is Detectron2's.
    cfg.MODEL.G_LOSS.WEIGHT = 0.0
    # "bounded", or "printed" for Equation 7 as it stands in the paper, which has no minimum.
    cfg.MODEL.G_LOSS.FORM = "bounded"

    # For MODEL.BACKBONE.NAME: build_timm_fpn_backbone.
    cfg.MODEL.TIMM = CfgNode()
    cfg.MODEL.TIMM.NAME = ""
    # "hub" for the pretrained weights of that name, a file, or "" for random ones.
    cfg.MODEL.TIMM.WEIGHTS = "hub"
    # The rest is for ViTs. The image is resized so that a token covers this many of its pixels.
    cfg.MODEL.TIMM.STRIDE = 16
    # 0 keeps the ViT frozen. Otherwise each linear layer learns a change of this rank.
    cfg.MODEL.TIMM.LORA_RANK = 0
    # The share of the tokens' channels that each training image goes without.
    cfg.MODEL.TIMM.DROPOUT = 0.0
    # Keep a frozen ViT's tokens on disk. It changes no result.
    cfg.MODEL.TIMM.CACHE = False
    # A folder that outlasts the run, and that runs may share. "" is one inside OUTPUT_DIR.
    cfg.MODEL.TIMM.CACHE_DIR = ""

    # One of the paper's baselines: "IBN", "SW", "IterNorm" or "ISW".
    cfg.MODEL.RESNETS.VARIANT = ""

    cfg.MODEL.CONSISTENCY = CfgNode()
    # Of the loss that ties an image's predictions to its corrupted view's. Switches that view on.
    cfg.MODEL.CONSISTENCY.WEIGHT = 0.0

    # The paper's ablations of MODEL.RESNETS.NORM: RN.
    cfg.MODEL.RN = CfgNode()
    # A number in [0, 1] holds every gate there. None learns them.
    cfg.MODEL.RN.FIXED_GATE = None
    # "l2", "l1" or "cosine".
    cfg.MODEL.RN.DISTANCE = "l2"

    # An adversarial loss that makes the two domains' feature maps alike.
    cfg.MODEL.DANN = CfgNode()
    # The full strength of the reversed gradient. 0 leaves the loss out.
    cfg.MODEL.DANN.WEIGHT = 0.0
    cfg.MODEL.DANN.IN_FEATURES = ["res3", "res4", "res5"]

    # A dataset is a registered name, or the path of a VOC folder, a .txt list or a COCO JSON.
    # Test sets of the training domain: scored like DATASETS.TEST, but not in the target mean.
    cfg.DATASETS.SOURCE_TEST = ()
    # The classes to train or evaluate. Empty: all those of the training data, or of the model.
    cfg.DATASETS.CLASSES = ()
    # Classes whose boxes are left out of every dataset. A model stores those of its training.
    cfg.DATASETS.IGNORED_CLASSES = ()
    # How to read ambiguous boxes: NAME for every dataset, or DATASET=NAME for one. The names are
    # upright, stored, xywh, xyxy, cxcywh, pixels, fractions, declared-size, or a scale factor.
    cfg.DATASETS.BOX_CONVENTIONS = ()
    # Target images to adapt to, as datasets or plain folders. No label is read.
    cfg.DATASETS.UNLABELLED = ()
    # Train on a corrupted view of each image too. Two-domain norms and DANN switch this on by
    # themselves where DATASETS.UNLABELLED is empty.
    cfg.INPUT.CORRUPTED_VIEW = False
    # Each view draws one of these families: "weather", "divalign" or "physaug".
    cfg.INPUT.CORRUPTIONS = ("weather",)
    # The values of black and white in images of more than 8 bits. Empty: as each file declares.
    cfg.INPUT.PIXEL_RANGE = ()
    # Boxes under this area, in px² after resizing, are neither objects nor background in training.
    cfg.INPUT.MIN_BOX_AREA = 0.0
    # An image is drawn with weight (share of the images that show its rarest class) ** -power.
    cfg.DATALOADER.RARE_CLASS_POWER = 0.0

    # "SGD" or "AdamW".
    cfg.SOLVER.OPTIMIZER = "SGD"
    # The pretrained backbone's learning rate, as a share of BASE_LR.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # A phase ends with a moving average of its weights, of this decay. 0 keeps the last step's.
    cfg.SOLVER.AVERAGE_DECAY = 0.0
    # The alphas' learning rate, as a multiple of BASE_LR.
    cfg.SEARCH.ALPHA_LR_FACTOR = 1.0
    # Where a file or the command line changes IMS_PER_BATCH, scale the learning rate and the
    # schedule with it, except for what is set in the same place.
    cfg.SOLVER.SCALE_WITH_BATCH = False
    # Each score is multiplied by its proposal's objectness, to this power.
    cfg.TEST.OBJECTNESS_POWER = 0.0
    # Above 0, a detection moves to the mean of the boxes that overlap it by more than this.
    cfg.TEST.VOTE_IOU = 0.0
    # While DETECTIONS_PER_IMAGE is Detectron2's 100, raise it and the RPN's limits for dense data.
    cfg.TEST.SCALE_LIMITS = True
    # Images scored at once by each process. Only images of one size share a batch.
    cfg.TEST.IMS_PER_BATCH = 4
