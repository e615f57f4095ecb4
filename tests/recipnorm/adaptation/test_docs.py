"""The commands and the snippet of docs/adaptation.md, at tiny size."""

import shutil
from glob import glob

from recipnorm.cli import main
from tests.manual import blocks, commands
from tests.recipnorm.adaptation.domain_files import TINY, write_domain

PAGE = "docs/adaptation.md"
DOMAINS = {"office31": ["amazon", "dslr", "webcam"], "OfficeHome": ["Art", "Clipart"]}
CHEAP = [*TINY, "--steps", "1", "--seed", "0", "--method", "source-only", "--norm", "rn"]


def test_the_manuals_commands_run(tmp_path, monkeypatch, capsys):
    lines = commands(PAGE)
    variables = dict(f"${line[0]}".split("=") for line in lines if len(line) == 1)
    colours = dict.fromkeys([*variables["$ten"].split(), *"abcdefghijklmno"], (90, 90, 90))
    monkeypatch.chdir(tmp_path)
    for dataset, names in DOMAINS.items():
        for index, name in enumerate(names):
            write_domain(tmp_path / dataset / name, 1 - index / 10, count=1, colours=colours)
    shutil.copytree("office31/webcam/mug", "my/photos")
    shutil.copy("my/photos/0.png", "night.jpg")

    def expand(word):
        return sorted(glob(word)) or variables.get(word, word).split()  # noqa: PTH207

    for _, *words in (line for line in lines if len(line) > 1):
        assert main([part for word in words for part in expand(word)] + CHEAP) == 0, words
    assert "Source only + RN, single best" in capsys.readouterr().out
    exec(*blocks(PAGE, "python"), {})
    assert capsys.readouterr().out.strip() in colours
