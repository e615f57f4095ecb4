import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gnas.nas.genotype import derive, dumps, entropy, load_genotype, parse, random_genotype
from gnas.nas.operations import CANDIDATES
from recipnorm.common.errors import UserError


def test_a_node_keeps_its_two_strongest_edges_and_never_none():
    alphas = torch.zeros(14, 8)
    # The last node's edges are rows 9 to 13, from states 0 to 4.
    alphas[9, CANDIDATES.index("none")] = 9
    alphas[10, CANDIDATES.index("skip_connect")] = 1
    alphas[11, CANDIDATES.index("dil_conv_5x5")] = 2
    alphas[12] = 50  # large, but no stronger after the softmax
    alphas[13, CANDIDATES.index("sep_conv_3x3")] = 3
    assert derive({"normal": alphas})["normal"][3] == [("dil_conv_5x5", 2), ("sep_conv_3x3", 4)]


def test_entropy_runs_from_log_8_to_0():
    assert entropy(torch.zeros(14, 8)).item() == pytest.approx(math.log(8))
    assert entropy(1e3 * torch.eye(8)).item() == pytest.approx(0)


@given(st.integers(0, 2**31))
def test_a_derived_genotype_is_valid_and_survives_json(seed):
    genotype = random_genotype(seed)
    assert parse(json.loads(dumps(genotype))) == genotype == random_genotype(seed)


def test_seeds_draw_different_genotypes():
    assert random_genotype(0) != random_genotype(1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_as_editors_save_it(tmp_path, encoding):
    genotype = random_genotype(0)
    (tmp_path / "g.json").write_text(dumps(genotype), encoding=encoding, newline="\r\n")
    assert load_genotype(tmp_path / "g.json") == genotype


def with_first_branch(branch, only=False):
    genotype = random_genotype(0)
    genotype["normal"][0][0] = branch
    if only:
        genotype["normal"] = [[branch, branch]] * 4
    return json.dumps(genotype)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "keys normal and reduction"),
        ("[" * 30000, "not a valid genotype"),
        (" " * 70000, "over 64 KiB"),
        (json.dumps({"normal": random_genotype(0)["normal"]}), "keys normal and reduction"),
        (json.dumps({"normal": [], "reduction": []}), "list of 4 nodes"),
        (with_first_branch(["skip_connect", 1], only=True), "nothing reads state 0"),
        (with_first_branch(["none", 0]), "'none' is not one of"),
        (with_first_branch([["skip_connect"], 0]), "is not one of"),
        (with_first_branch(["skip_connect", 2]), "states 0 to 1, not 2"),
        (with_first_branch(["skip_connect", -1]), "states 0 to 1, not -1"),
        (with_first_branch(["skip_connect", True]), "not True"),
        (with_first_branch("skip_connect"), r"two \[operation, state\] pairs"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "g.json").write_text(text)
    with pytest.raises(UserError, match=rf"g\.json.*{cause}"):
        load_genotype(tmp_path / "g.json")


@given(
    node=st.integers(0, 3),
    branch=st.recursive(
        st.none() | st.booleans() | st.integers(-1, 6) | st.floats() | st.sampled_from(CANDIDATES),
        lambda values: st.lists(values, min_size=1, max_size=3),
        max_leaves=3,
    )
    | st.tuples(st.sampled_from(CANDIDATES), st.integers(-1, 6)),
)
def test_any_branch_is_refused_or_is_a_real_operation_on_an_earlier_state(node, branch):
    genotype = random_genotype(0)
    genotype["normal"][node][0] = branch
    try:
        name, source = parse(json.loads(json.dumps(genotype)))["normal"][node][0]
    except ValueError as error:
        assert str(error).startswith("normal cell")
    else:
        assert name in set(CANDIDATES) - {"none"} and source in range(2 + node)
