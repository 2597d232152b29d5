"""Each fast path against plain PyTorch in float64."""

import copy
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import make_method
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from fwdfwd.core.device import limit_threads
from fwdfwd.kernels import convolution, products, sparse
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn import Dense, ImageShape, LabelConv, LabelDense, TwoPassNetwork
from fwdfwd.nn.goodness import NORMALISATIONS, mean_square, unit_length, unit_rms

SEEDS = st.integers(0, 2**31)


@pytest.fixture(autouse=True)
def _use_two_threads():
    with limit_threads(2):
        yield


def make_every_layer_method(layer, sharpness, **settings):
    """Return an every-layer method whose only layer is `layer`."""
    method = make_method("every-layer", widths=[4], sharpness=sharpness, **settings)
    method.network.layers[0] = layer
    method.optimizers[0] = method.create_optimizer(layer)
    return method


def make_two_pass_method(**settings):
    """Return a two-pass method at its first step, with one layer of 12 inputs."""
    method = make_method("two-pass", widths=[64], sharpness=2.0, label="overlay", **settings)
    method.start_step(Progress(0, 1))
    return method


def assert_results_close(actual, expected, **tolerances):
    assert_close(actual.loss.double(), expected.loss, **tolerances)
    assert_close(actual.outputs.double(), expected.outputs, **tolerances)
    assert_close([g.double() for g in actual.gradients], list(expected.gradients), **tolerances)


def assert_relative_errors_below(tolerance, actual, expected):
    for actual_tensor, expected_tensor in zip(
        [actual.outputs, *actual.gradients], [expected.outputs, *expected.gradients], strict=True
    ):
        assert (actual_tensor - expected_tensor).norm() < tolerance * expected_tensor.norm()


@given(
    st.integers(1, 300),
    st.integers(1, 600),
    st.integers(1, 200),
    st.floats(0, 1),
    st.booleans(),
    SEEDS,
)
def test_sparse_product(row_count, inner_size, column_count, density, is_transposed, seed):
    torch.manual_seed(seed)
    left = torch.randn(row_count, inner_size).where(torch.rand(row_count, inner_size) < density, 0)
    left = left.T.contiguous().T if is_transposed else left
    right = torch.randn(inner_size, column_count)
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 2**-8):
        actual = sparse.multiply_sparse(left.to(dtype), right.to(dtype))
        expected = left.to(dtype).double() @ right.to(dtype).double()
        assert_close(actual.double(), expected, atol=2e-4, rtol=tolerance)


def test_sparse_product_propagates_nan_and_rejects_mismatched_shapes():
    left = torch.tensor([[torch.nan, 0], [0, 1]])
    assert sparse.multiply_sparse(left, torch.ones(2, 3)).isnan().all(1).tolist() == [True, False]
    with pytest.raises(RuntimeError, match="shapes"):
        sparse.multiply_sparse(left, torch.ones(3, 3))


@pytest.mark.parametrize("backend", ["sparse", "onednn", "default"])
def test_each_backend_gives_the_product_and_its_gradients(backend, monkeypatch):
    monkeypatch.setattr(sparse, "multiply_sparse", Mock(wraps=sparse.multiply_sparse))
    monkeypatch.setattr(products, "multiply_with_onednn", Mock(wraps=products.multiply_with_onednn))
    monkeypatch.setattr(products, "prefers_onednn", lambda: backend == "onednn")
    torch.manual_seed(0)
    inputs = torch.randn(200, 500).sub(1).relu() if backend == "sparse" else torch.randn(200, 500)
    weight = torch.randn(500, 400)
    output_gradient = torch.randn(200, 400)
    outputs = products.apply_linear(inputs.requires_grad_(), weight.requires_grad_())
    actual = [outputs, *torch.autograd.grad(outputs, [inputs, weight], output_gradient)]
    expected = [
        inputs.double() @ weight.double(),
        output_gradient.double() @ weight.double().T,
        inputs.double().T @ output_gradient.double(),
    ]
    assert_close(actual, expected, atol=1e-3, rtol=1e-5, check_dtype=False)
    assert sparse.multiply_sparse.call_count == (2 if backend == "sparse" else 0)
    assert products.multiply_with_onednn.call_count == (3 if backend == "onednn" else 0)


def test_linear_has_first_and_second_derivatives():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (4, 2)]
    ]
    assert torch.autograd.gradcheck(products.apply_linear, inputs)
    assert torch.autograd.gradgradcheck(products.apply_linear, inputs)


@given(st.integers(1, 40), st.integers(1, 300), st.integers(2, 12), st.floats(0.1, 500), SEEDS)
def test_every_layer_closed_form_matches_autograd(row_count, width, class_count, sharpness, seed):
    torch.manual_seed(seed)
    layer = LabelDense(7, width, class_count).double()
    method = make_every_layer_method(layer, sharpness)
    inputs = torch.randn(row_count, 7).double()
    targets = torch.randn(row_count, class_count).double().softmax(1)
    expected = method.compute_by_autograd(0, inputs, targets)
    goodness = (layer.project(inputs)[:, None] + layer.bias).relu().square().mean(2)
    assert_close(expected.loss, F.cross_entropy(sharpness * goodness, targets))
    with torch.no_grad():
        assert_close(layer.compute_scores(layer.project(inputs)), goodness)
        assert_results_close(method.compute_closed_form(0, inputs, targets), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_closed_forms_in_training_precision(dtype, tolerance):
    torch.manual_seed(0)
    inputs = torch.randn(30, 12)
    targets = torch.randn(30, 4).softmax(1)
    every_layer = make_every_layer_method(LabelDense(12, 64, 4), 2.0)
    two_pass = make_two_pass_method()
    for method, arguments, float64_arguments in [
        (every_layer, [targets], [targets.double()]),
        (two_pass, [10, two_pass.state], [10, two_pass.state]),
    ]:
        with torch.no_grad():
            actual = method.compute_closed_form(0, inputs.to(dtype), *arguments)
        expected = method.double().compute_by_autograd(0, inputs.double(), *float64_arguments)
        assert actual.outputs.dtype == dtype
        assert_relative_errors_below(tolerance, actual, expected)


def test_adversarial_perturbation_matches_autograd_and_increases_the_loss():
    torch.manual_seed(0)
    layer = LabelDense(7, 50, 2, normalise="none").double()
    inputs = torch.randn(20, 7).double()
    autograd_layer = LabelDense(7, 50, 2, F.relu, normalise="none").double()
    autograd_layer.load_state_dict(layer.state_dict())
    assert layer.has_kernel
    assert not autograd_layer.has_kernel
    settings = {"adversarial": 0.02, "adversarial_doubt": 0.1}
    method = make_every_layer_method(layer, 2.0, **settings)
    autograd_method = make_every_layer_method(autograd_layer, 2.0, **settings)
    with torch.no_grad():
        one_hot = F.one_hot(layer.compute_scores(layer.project(inputs)).argmax(1), 2).double()
        one_hot[0] = 1 - one_hot[0]
        perturbed = method.perturb_inputs(inputs, one_hot)
        assert_close(perturbed, autograd_method.perturb_inputs(inputs, one_hot))
        assert method.perturb_inputs(inputs, 1 - one_hot).equal(inputs)
    original_loss = method.compute_by_autograd(0, inputs, one_hot).loss
    assert method.compute_by_autograd(0, perturbed, one_hot).loss > original_loss


@given(
    st.integers(1, 20),
    st.sampled_from([2, 3]),
    st.sampled_from(["threshold", "pairwise"]),
    st.booleans(),
    SEEDS,
)
def test_two_pass_closed_form_matches_autograd(row_count, pass_count, loss, has_peers, seed):
    torch.manual_seed(seed)
    peer_normalisation = 0.1 if has_peers else 0.0
    method = make_two_pass_method(loss=loss, peer_normalisation=peer_normalisation, seed=seed)
    method.double()
    inputs = torch.randn(pass_count * row_count, 12).double()
    initial_peers = copy.deepcopy(method.peers)
    with torch.no_grad():
        actual = method.compute_closed_form(0, inputs, row_count, method.state)
    method.peers = initial_peers
    expected = method.compute_by_autograd(0, inputs, row_count, method.state)
    assert_results_close(actual, expected, atol=1e-6, rtol=1e-7)


def test_row_norms_in_bfloat16():
    torch.manual_seed(0)
    inputs = torch.randn(400, 333).mul(torch.arange(400)[:, None]).bfloat16()
    for function in unit_rms, unit_length, mean_square:
        assert_close(function(inputs).double(), function(inputs.double()), atol=1e-6, rtol=2**-8)


@pytest.mark.parametrize("label_mode", ["overlay", "append"])
@pytest.mark.parametrize("normalise", NORMALISATIONS)
def test_sharing_the_first_product_matches_one_pass_for_each_label(label_mode, normalise):
    torch.manual_seed(0)
    input_size = 13 if label_mode == "append" else 9
    layers = Dense(input_size, 20, normalise=normalise), Dense(20, 8)
    network = TwoPassNetwork(layers, 4, label_mode, 2.5).double()
    inputs = torch.randn(6, 9).double()
    label_scores = []
    for label in range(4):
        activations = network.activities(network.embed(inputs, torch.full([6], label)))
        label_scores.append(torch.stack([mean_square(outputs) for outputs in activations]))
    assert_close(network.compute_layer_scores(inputs), torch.stack(label_scores, 2))


def test_the_cuda_convolution_has_correct_gradients_and_restores_cudnn_options(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    images = torch.randn(2, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    filters = torch.randn(3, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(convolution._ExactConvolution.apply, (images, filters))
    assert torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.deterministic


@given(
    st.builds(
        ImageShape, st.integers(2, 9), st.integers(2, 9), st.sampled_from([1, 3, 32]), st.booleans()
    ),
    st.integers(1, 3),
    st.integers(1, 5),
    st.booleans(),
    SEEDS,
)
@example(ImageShape(40, 31, 32), 1, 4, True, 0)  # This has a shortcut, and several chunks.
def test_convolution_closed_form_matches_autograd(image_shape, pooling, grid, shortcut, seed):
    torch.manual_seed(seed)
    layer = LabelConv(image_shape, 32, 3, pooling=pooling, shortcut=shortcut, grid=grid).double()
    method = make_every_layer_method(layer, 8.0)
    inputs = torch.randn(30, image_shape.size).double()
    targets = torch.randn(30, 3).double().softmax(1)
    with torch.no_grad():
        layer.bias.normal_()
        expected = method.compute_by_autograd(0, inputs, targets)
        assert_results_close(method.compute_closed_form(0, inputs, targets), expected)


@pytest.mark.parametrize("channel_count", [3, 32])
def test_convolution_closed_form_in_bfloat16(channel_count):
    torch.manual_seed(0)
    layer = LabelConv(ImageShape(9, 8, channel_count), 16, 3, pooling=2)
    method = make_every_layer_method(layer, 8.0)
    inputs = torch.randn(8, 72 * channel_count)
    targets = torch.eye(8, 3).add(0.1).softmax(1)
    with torch.no_grad():
        actual = method.compute_closed_form(0, inputs.bfloat16(), targets)
    assert_relative_errors_below(0.1, actual, method.compute_by_autograd(0, inputs, targets))
