"""Reading the manual's code blocks, to run them."""

import re
import shlex
from pathlib import Path

from tests.commands import TINY

ROOT = Path(__file__).parents[1]
# Makes any packaged config small enough for a test, with nothing to download.
SMALL = [
    *("MODEL.WEIGHTS", "", "INPUT.MIN_SIZE_TRAIN", "64", "INPUT.MIN_SIZE_TEST", "64"),
    *("MODEL.RESNETS.OUT_FEATURES", "[res2]", "MODEL.FPN.IN_FEATURES", "[res2]"),
    *("MODEL.RPN.IN_FEATURES", "[p2]", "MODEL.ROI_HEADS.IN_FEATURES", "[p2]"),
    *("MODEL.ANCHOR_GENERATOR.SIZES", "[[24]]", "MODEL.BACKBONE.FREEZE_AT", "0"),
    *("MODEL.DANN.IN_FEATURES", "[res2]", *TINY),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(*pages):
    """The words of each line of the pages' shell blocks."""
    script = "".join(block for page in pages for block in blocks(page, "sh"))
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]
