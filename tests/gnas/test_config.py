import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg

from gnas import UserError, add_gnas_config, load_config
from gnas.config import PACKAGED, flatten, restore_config


def test_the_papers_recipe():
    cfg = load_config("gnas_search.yaml")
    assert (cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.G_LOSS.WEIGHT) == (101, 1)
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.IMS_PER_BATCH) == (0.02, 4)
    assert cfg.SEARCH.MAX_ITER == cfg.SOLVER.MAX_ITER == 12 * -(-19395 // 4)
    assert ("cuda" if torch.cuda.is_available() else "cpu") == cfg.MODEL.DEVICE


@pytest.mark.parametrize("path", sorted(PACKAGED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_packaged_config_reads_as_detectron2_reads_it_and_survives_storage(path):
    stock = get_cfg()
    add_gnas_config(stock)
    stock.merge_from_file(path)
    ours = load_config(path.name, ["MODEL.DEVICE", "cuda", "OUTPUT_DIR", "./output"])
    assert ours == stock
    stored = flatten(ours) | {"KEY.OF_ANOTHER_DETECTRON2": 1}
    assert restore_config(stored, "file", ["MODEL.DEVICE", "cuda"]) == ours


def test_the_schedule_follows_the_batch_except_where_it_is_set(tmp_path):
    solver = load_config("gnas_search.yaml", ["SOLVER.IMS_PER_BATCH", "16"]).SOLVER
    assert (solver.BASE_LR, solver.MAX_ITER, solver.STEPS) == (0.08, 14547, (9698, 13335))

    (tmp_path / "mine.yaml").write_text(
        "_BASE_: gnas_search.yaml\nSOLVER: {MAX_ITER: 3, IMS_PER_BATCH: 1}"
    )
    cfg = load_config(tmp_path / "mine.yaml")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.SEARCH.MAX_ITER) == (0.005, 3, 4 * 58188)
    assert cfg.OUTPUT_DIR == "output/mine"


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("MODEL.G_LOSS.WEIGHT", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("SOLVER.MAX_ITER", "1e3", 1000),
        ("SOLVER.AMP.ENABLED", "false", False),
        ("OUTPUT_DIR", "2027", "2027"),
        ("MODEL.WEIGHTS", "", ""),
        ("MODEL.RN.FIXED_GATE", "1", 1),
        ("INPUT.MIN_SIZE_TRAIN", "480", (480,)),
        ("DATASETS.TEST", "a_test", ("a_test",)),
        ("DATASETS.TEST", "('a', 'b')", ("a", "b")),
        ("DATASETS.TEST", "(a,b)", ("a", "b")),
        ("DATASETS.TEST", "(a,)", ("a",)),
        ("DATASETS.TEST", "[a, b]", ("a", "b")),
        ("DATASETS.TEST", "2027", ("2027",)),
        ("DATASETS.TEST", "()", ()),
        ("DATASETS.CLASSES", "[no, Off, 010, 1:2]", ("no", "Off", "010", "1:2")),
        ("SOLVER.AMP.ENABLED", "No", False),
    ],
)
def test_values_as_people_type_them(key, typed, value):
    found = flatten(load_config("gnas_mini", [key, typed]))[key]
    assert found == value
    assert isinstance(found, str) == isinstance(value, str)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_may_extend_its_packaged_namesake(tmp_path, encoding):
    path = tmp_path / "gnas_mini.yaml"
    text = "_BASE_: gnas_mini.yaml  # größer\nSOLVER:\n  BASE_LR: 2e-3\n"
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert load_config(path) == load_config("gnas_mini.yaml", ["SOLVER.BASE_LR", 0.002])


def test_names_that_yaml_takes_for_numbers_and_switches_stay_names(tmp_path):
    text = "OUTPUT_DIR: 0104\nDATASETS: {CLASSES: [yes, no, 007]}\nSOLVER: {NESTEROV: yes}"
    (tmp_path / "mine.yaml").write_text(text)
    cfg = load_config(tmp_path / "mine.yaml")
    assert (cfg.OUTPUT_DIR, cfg.DATASETS.CLASSES) == ("0104", ("yes", "no", "007"))
    assert cfg.SOLVER.NESTEROV is True


def test_a_number_with_leading_zeros_is_decimal(tmp_path):
    (tmp_path / "mine.yaml").write_text("SOLVER: {MAX_ITER: 0100}")
    cfg = load_config(tmp_path / "mine.yaml", ["SEED", "08"])
    assert (cfg.SOLVER.MAX_ITER, cfg.SEED) == (100, 8)


def test_a_section_may_be_commented_out(tmp_path):
    (tmp_path / "gnas_mini.yaml").write_text("_BASE_: gnas_mini.yaml\nSOLVER:\n  # BASE_LR: 1\n")
    assert load_config(tmp_path / "gnas_mini.yaml") == load_config("gnas_mini.yaml")


MERGES = "A: &a0 {B: 1}\n" + "".join(f"A{i}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40))
BOMB = "A: &a0 [1]\n" + "".join(f"A{i}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SOLVER: {BASELR: 1}", r"unknown key SOLVER.BASELR \(did you mean SOLVER.BASE_LR"),
        ("SOLVER: {MAX_ITER: many}", "MAX_ITER takes a number"),
        ("SOLVER: {MAX_ITER: 2.5}", "whole number"),
        ("SOLVER: {BASE_LR: .nan}", "takes a number"),
        ("SOLVER:\n\tBASE_LR: 1", "not valid YAML"),
        ("SOLVER: {BASE_LR: 1}\nSOLVER: {MAX_ITER: 1}", "SOLVER appears twice"),
        ("- 1", "expected `KEY: value`"),
        ("", "expected `KEY: value`"),
        ("SEED: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("_BASE_: ./mine.yaml", "circle"),
        ("_BASE_: absent.yaml", "no config"),
        (BOMB, "at most 100,000 values"),
        (MERGES, "at most 100,000 values"),
        ("#" * (1 << 20) + "\n", "at most 1 MiB"),
        ("SOLVER: {STEPS: [60,000, 80,000]}", "STEPS takes a list of numbers"),
        ("SEED: __import__('os').getpid()", "SEED takes a number"),
        ("A: " + "[" * 1000, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=cause) as error:
        load_config(tmp_path / "mine.yaml")
    assert "mine.yaml" in str(error.value)
    assert "\n" not in str(error.value)


def test_help_and_check_start_without_torch(scenes):
    script = (
        "import sys; from gnas.cli import main;"
        f"assert main(['check', {str(scenes)!r}]) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
