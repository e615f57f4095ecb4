#!/usr/bin/env python
"""G-NAS's training script, with Detectron2's flags. It is the same as `gnas train`."""

import sys
from pathlib import Path

# For a checkout that is not installed. Spawned processes import this module too.
sys.path.append(str(Path(__file__).resolve().parents[1] / "RecipNorm"))

from gnas.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
