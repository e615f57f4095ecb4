"""The matrix form against the textbook twin."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gnas.nas.genotype import KINDS, random_genotype
from gnas.nas.network import CellNetwork
from gnas.nas.operations import CANDIDATES, OPERATIONS
from tests import costs, textbook

PAPERS = [("normal", 3), ("reduction", 6)]
AUTHORS = [("reduction", 4), ("reduction", 6)]

genotypes = st.fixed_dictionaries(
    {
        kind: st.tuples(
            *(
                st.lists(
                    st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, node + 1)),
                    min_size=2,
                    max_size=2,
                    unique=True,
                )
                for node in range(4)
            )
        )
        .map(list)
        .filter(lambda nodes: {0, 1} <= {source for node in nodes for _, source in node})
        for kind in KINDS
    }
)


def twins(side, cells, genotype=None, dtype=torch.float64):
    torch.manual_seed(0)
    arguments = (5, side, 9, cells, genotype)
    fast, twin = CellNetwork(*arguments).to(dtype), textbook.Network(*arguments).to(dtype)
    with torch.no_grad():
        for name, parameter in fast.named_parameters():
            if "alphas" in name or ".norm." in name:
                parameter += 0.3 * torch.randn_like(parameter)
    textbook.copy_weights(fast, twin)
    return fast, twin


def assert_agree(fast, twin, side, rois=5):
    x = torch.randn(rois, 5, side, side, dtype=torch.float64, requires_grad=True)
    x_twin = x.detach().clone().requires_grad_()
    y, y_twin = fast(x), twin(x_twin)
    torch.testing.assert_close(y, y_twin)

    grad = torch.randn_like(y_twin)
    y.backward(grad)
    y_twin.backward(grad)
    torch.testing.assert_close(x.grad, x_twin.grad)
    compared = set()
    for (plain, part), (ours, index) in textbook.pair_up(fast, twin):
        compared |= {plain, ours}
        if plain.requires_grad:
            plain, ours = plain.grad, ours.grad
        torch.testing.assert_close(ours[index].reshape(plain[part].shape), plain[part])
    assert compared >= set(fast.parameters())
    assert compared >= {p for p in twin.parameters() if p.grad is not None}

    torch.testing.assert_close(fast.eval()(x), twin.eval()(x))


def test_the_twin_has_the_same_candidates():
    assert list(CANDIDATES) == textbook.NAMES


@pytest.mark.parametrize("side", [1, 2, 4, 7, 8, 14])
def test_supernet_agrees_in_outputs_gradients_and_statistics(side):
    assert_agree(*twins(side, PAPERS), side)


@pytest.mark.parametrize("genotype", [None, random_genotype(1)], ids=["supernet", "fixed"])
def test_two_reduction_cells_agree(genotype):
    assert_agree(*twins(4, AUTHORS, genotype), side=4)


@settings(max_examples=15)
@given(genotypes, st.sampled_from([3, 6, 7, 13]), st.integers(2, 4))
def test_any_genotype_agrees(genotype, side, rois):
    assert_agree(*twins(side, PAPERS, genotype), side, rois)


def test_float32_keeps_its_precision():
    fast, twin = twins(7, [("normal", 16), ("reduction", 32)], dtype=torch.float32)
    x = torch.randn(24, 5, 7, 7)
    torch.testing.assert_close(fast(x).double(), twin.double()(x.double()), atol=5e-5, rtol=0)


@pytest.mark.parametrize("genotype", [None, random_genotype(0)], ids=["supernet", "fixed"])
def test_bfloat16_follows_float32(genotype):
    fast, _ = twins(7, PAPERS, genotype, torch.float32)
    x = torch.randn(16, 5, 7, 7)

    def gradients(half):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            y = fast(x)
        assert y.dtype == (torch.bfloat16 if half else torch.float32)
        grads = torch.autograd.grad(y.float().square().sum(), list(fast.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    assert torch.cosine_similarity(gradients(True), gradients(False), dim=0) > 0.99


def test_taps_that_a_small_kernel_lacks_get_no_gradient():
    fast, _ = twins(7, PAPERS)
    fast(torch.randn(2, 5, 7, 7, dtype=torch.float64)).square().sum().backward()
    layers = [m for m in fast.modules() if hasattr(m, "kernels")]
    assert layers
    for layer in layers:
        for grad, kernel in zip(layer.weight.grad, layer.kernels, strict=True):
            assert not grad[:, kernel.size**2 :].any()


def test_alphas_are_in_the_state_dict_of_a_supernet_only():
    supernet = CellNetwork(5, 7, 9, PAPERS).state_dict()
    assert supernet["alphas.normal"].shape == supernet["alphas.reduction"].shape == (14, 8)
    fixed = CellNetwork(5, 7, 9, PAPERS, random_genotype(0)).state_dict()
    assert not any("alphas" in name for name in fixed)


def test_no_rois_give_no_features():
    assert CellNetwork(5, 7, 9, PAPERS).eval()(torch.zeros(0, 5, 7, 7)).shape == (0, 24, 4, 4)


def test_the_search_keeps_less_and_calls_less_than_its_twin():
    fast, twin = twins(7, [("normal", 8), ("reduction", 16)], dtype=torch.float32)
    x = torch.randn(32, 5, 7, 7)
    assert costs.saved_bytes(fast, x) < 0.4 * costs.saved_bytes(twin, x)
    assert costs.operator_calls(fast, x) < costs.operator_calls(twin, x) / 3
