"""Every layer against its equations, written plainly in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import recipnorm

EPS = 1e-5
LAYOUTS = [torch.contiguous_format, torch.channels_last]
TWO_DOMAIN = [name for name in recipnorm.NORMS if name != "BN"]


def moments(x):
    rows = x.transpose(0, 1).flatten(1)
    return rows.mean(1), rows.var(1, correction=0)


def standardize(x, mean, var, weight, bias):
    return ((x.movedim(1, -1) - mean) / (var + EPS).sqrt() * weight + bias).movedim(-1, 1)


def aggregate(layer, own, other, gate):
    borrowed = other
    if layer.compensation:
        a, b = own.view(-1, layer.group_size), other.view(-1, layer.group_size)
        d = a.mean(1)[:, None] - b.mean(1)[None, :]
        energy = {"l2": -(d**2), "l1": -d.abs(), "cosine": a @ b.T}[layer.distance]
        borrowed = (energy.softmax(1) @ b).flatten()
    return gate * own + (1 - gate) * borrowed


def transnorm_gain(mean_s, var_s, mean_t, var_t):
    d = (mean_s / (var_s + EPS).sqrt() - mean_t / (var_t + EPS).sqrt()).abs()
    return 1 + (len(d) * (1 + d) ** -1 / ((1 + d) ** -1).sum()).detach()


def equations(name, layer, x, sources):
    parts = x[:sources], x[sources:]
    outputs = []
    for domain in 0, 1:
        (mean, var), (other_mean, other_var) = moments(parts[domain]), moments(parts[1 - domain])
        weight, bias, gain = layer.weight, layer.bias, 1
        if name == "BN":
            mean, var = moments(x)
        elif name == "RN":
            gates = layer.gate[:, domain] if layer.fixed_gate is None else [layer.fixed_gate] * 2
            mean = aggregate(layer, mean, other_mean, gates[0])
            var = aggregate(layer, var, other_var, gates[1])
        elif name == "AutoDIAL":
            a = layer.gate
            var = a * var + (1 - a) * other_var + a * (1 - a) * (mean - other_mean) ** 2
            mean = a * mean + (1 - a) * other_mean
        elif name == "DSBN" and domain == 0:
            weight, bias = layer.source_weight, layer.source_bias
        elif name == "TransNorm":
            gain = transnorm_gain(mean, var, other_mean, other_var)
        outputs.append(standardize(parts[domain], mean, var, gain * weight, gain * bias))
    return torch.cat(outputs)


def make(name, shape, **options):
    """A float64 layer with every parameter away from its start, and a batch for it."""
    torch.manual_seed(0)
    dims = max(1, len(shape) - 2)
    layer = recipnorm.get_norm(name, shape[1], dims, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.55, 0.95)
    spread, mean = torch.randn(2, *shape[:2], *[1] * (len(shape) - 2), dtype=torch.float64)
    return layer, torch.randn(shape, dtype=torch.float64) * (spread / 4).exp() + mean


def with_gradients(function, layer, x):
    x = x.detach().requires_grad_()
    y = function(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def assert_follows_equations(name, layer, x, sources=None, tolerance=1e-9):
    """The output and each gradient are right to `tolerance` of their largest value."""
    sources = sources or len(x) // 2
    exact = copy.deepcopy(layer).double()
    expected = with_gradients(lambda x: equations(name, exact, x, sources), exact, x.double())
    with recipnorm.split(layer, sources):
        actual = with_gradients(layer, layer, x)
    for got, want in zip(actual, expected, strict=True):
        scale = max(want.abs().max().item(), 1e-2)
        torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("name", recipnorm.NORMS)
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    sources=st.integers(2, 4),
    targets=st.integers(2, 4),
    channels=st.integers(1, 9),
    spatial=st.lists(st.integers(1, 6), max_size=3),
    layout=st.sampled_from(["contiguous", "channels last", "sliced"]),
)
def test_any_shape_layout_and_split(name, sources, targets, channels, spatial, layout):
    layer, x = make(name, (sources + targets, channels, *spatial))
    if layout == "channels last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif layout == "sliced":
        x = torch.stack([x, x], -1)[..., 0]
    assert_follows_equations(name, layer, x, sources)


@pytest.mark.parametrize(
    "options",
    [
        {"compensation": False},
        {"fixed_gate": 0.0},
        {"fixed_gate": 0.25},
        {"fixed_gate": 1.0},
        {"distance": "l1"},
        {"distance": "cosine", "group_size": 2},
        {"group_size": 3},
        {"affine": False},
    ],
    ids=str,
)
def test_ablations(options):
    assert_follows_equations("RN", *make("RN", (4, 12, 3, 2), **options))


@pytest.mark.parametrize(("channels", "size"), [(1023, 1), (1024, 2), (1600, 2), (2048, 4)])
def test_wide_layers_group_their_channels(channels, size):
    layer, x = make("RN", (8, channels))
    assert layer.group_size == size
    assert_follows_equations("RN", layer, x)


def test_images_too_large_to_measure_at_once():
    assert_follows_equations("RN", *make("RN", (6, 4, 256, 256)))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_gates_of_one_give_a_batchnorm_per_domain(momentum):
    layer = recipnorm.RecipNorm2d(5, momentum=momentum).double()
    source, target = (nn.BatchNorm2d(5, momentum=momentum).double() for _ in range(2))
    for step in range(3):
        x = make("RN", (6, 5, 3, 3))[1] * (step + 1)
        torch.testing.assert_close(layer(x), torch.cat([source(x[:3]), target(x[3:])]))
    torch.testing.assert_close(layer.source_running_mean, source.running_mean)
    torch.testing.assert_close(layer.source_running_var, source.running_var)
    torch.testing.assert_close(layer.eval()(x), target.eval()(x))


@pytest.mark.parametrize("name", TWO_DOMAIN)
def test_evaluation_treats_samples_as_training_treated_the_target(name):
    layer, x = make(name, (4, 5, 100, 100), momentum=1.0)
    trained = layer(x)[2:]
    with torch.profiler.profile(acc_events=True) as profile:
        evaluated = layer.eval()(x[2:])
    torch.testing.assert_close(evaluated, trained, rtol=0, atol=1e-3)  # Bessel's correction
    assert [event.name for event in profile.events()].count("aten::batch_norm") == 1


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", TWO_DOMAIN)
def test_autocast_keeps_statistics_in_float32(name, layout):
    layer, x = make(name, (4, 16, 8, 8), momentum=1.0)
    x = x.to(torch.bfloat16, memory_format=layout)
    exact = copy.deepcopy(layer)
    exact(x.double())
    with torch.autocast("cpu"):
        y = layer.float()(x)
        assert_follows_equations(name, layer, x, tolerance=1e-2)
    assert y.dtype == torch.bfloat16
    assert y.is_contiguous(memory_format=layout)
    torch.testing.assert_close(layer.running_var, exact.running_var.float())
    torch.testing.assert_close(layer.running_mean, exact.running_mean.float())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("scale", "offset"), [(1, 1000), (300, 0), (1e-4, 0), (0, 3)])
def test_float32_is_sound_at_extreme_statistics(scale, offset, layout):
    layer, x = make("RN", (4, 16, 8, 8))
    x = (x * scale + offset).to(torch.float32, memory_format=layout)
    assert_follows_equations("RN", layer.float(), x, tolerance=5e-3)


@pytest.mark.parametrize("name", TWO_DOMAIN)
def test_the_input_is_the_only_activation_saved(name):
    layer, x = make(name, (4, 64, 8, 8))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x.requires_grad_())
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() > 8 * 64}
    assert large == {x.data_ptr()}


def test_a_frozen_input_and_an_in_place_activation():
    layer, x = make("RN", (4, 6, 3, 3))
    expected = torch.autograd.grad(equations("RN", layer, x, 2).relu().sum(), layer.gate)
    torch.testing.assert_close(torch.autograd.grad(layer(x).relu_().sum(), layer.gate), expected)


@pytest.mark.parametrize("name", TWO_DOMAIN)
def test_compiles_to_one_graph(name):
    torch.compiler.reset()
    layer, x = make(name, (4, 6, 4, 4))
    x, eager = x.contiguous(memory_format=torch.channels_last), copy.deepcopy(layer)
    # The default backend starts from the same traced graphs, and takes far longer to build them.
    layer.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(layer, layer, x), with_gradients(eager, eager, x))
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())
