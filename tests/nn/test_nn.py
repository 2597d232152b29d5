import copy

import pytest
import torch
from helpers import METHOD_NAMES, copy_state, make_batch, make_method, run_steps, states_equal
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fwdfwd import SettingsError, nn


@given(st.sampled_from([2, 3, 10, 100]), st.floats(0, 1), st.integers(0, 2**31))
def test_no_negative_has_its_own_label(classes, skew, seed):
    torch.manual_seed(seed)
    labels = torch.randint(classes, (500,)).where(torch.rand(500) > skew, 0)
    logits = 1e4 * torch.eye(classes)[labels]
    for wrong_labels in nn.random_negatives(labels, classes), nn.hard_negatives(labels, logits):
        assert (wrong_labels != labels).all()
        assert 0 <= wrong_labels.min() <= wrong_labels.max() < classes


def test_negatives_follow_their_distributions():
    torch.manual_seed(0)
    labels = torch.zeros(20_000, dtype=torch.long)
    logits = torch.tensor([90.0, 1, 3]).log()
    for wrong_labels, frequencies in [
        (nn.random_negatives(labels, 3), [0, 0.5, 0.5]),
        (nn.hard_negatives(labels, logits.expand(20_000, 3)), [0, 0.25, 0.75]),
    ]:
        assert (wrong_labels.bincount() / 20_000).tolist() == pytest.approx(frequencies, abs=0.02)


@pytest.mark.parametrize("loss", [nn.threshold_loss, nn.pairwise_loss])
def test_losses_are_finite_at_extremes_and_have_gradients_of_the_correct_sign(loss):
    positive = torch.tensor([1e4, -1e4, 0.5], requires_grad=True)
    negative = torch.tensor([-1e4, 1e4, 0.5], requires_grad=True)
    value = loss(positive, negative)
    value.backward()
    assert torch.cat([value[None], positive.grad, negative.grad]).isfinite().all()
    assert (positive.grad[1:] < 0).all()
    assert (negative.grad[1:] > 0).all()


@pytest.mark.parametrize(("normalise", "length"), [("rms", 8**0.5), ("length", 1)])
def test_goodness_does_not_leak_to_the_next_layer(normalise, length):
    layer = nn.Dense(8, 5, normalise=normalise)
    activations = torch.rand(6, 8)
    assert_close(layer(100 * activations), layer(activations))
    assert_close(layer.normalise(activations).norm(dim=1), torch.full([6], float(length)))
    zeros = torch.zeros(2, 8, requires_grad=True)
    value = layer.goodness(layer(zeros)).sum()
    assert value.isfinite()
    assert all(g.isfinite().all() for g in torch.autograd.grad(value, [zeros, layer.weight]))


@pytest.mark.parametrize("method", ["every-layer", "two-pass"])
def test_a_layers_goodness_gives_no_other_layer_a_gradient(method):
    network = make_method(method).network
    network.compute_layer_scores(make_batch().inputs)[1].sum().backward()
    assert [bool(layer.weight.grad.any()) for layer in network.layers] == [False, True, False]


def test_labels_are_overlaid_or_appended_on_a_copy():
    x = torch.full((1, 4), 7.0)
    labels = torch.tensor([1])
    overlay = nn.TwoPassNetwork([nn.Dense(4, 3)], 2, "overlay")
    append = nn.TwoPassNetwork([nn.Dense(6, 3)], 2, "append", label_strength=4)
    assert overlay.embed(x, labels).tolist() == [[0, 1, 7, 7]]
    assert overlay.embed(x).tolist() == [[0.5, 0.5, 7, 7]]
    assert append.embed(x, labels).tolist() == [[7, 7, 7, 7, 0, 4]]
    assert (x == 7).all()


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_networks_are_ordinary_modules(method):
    trained = make_method(method)
    run_steps(trained, range(1), step_count=9)
    network = trained.network
    untrained = make_method(method, seed=1).network
    x = make_batch().inputs
    assert not network.eval().training
    assert not states_equal(copy_state(untrained), copy_state(network))
    untrained.load_state_dict(network.state_dict())
    assert torch.equal(untrained(x), network(x))
    assert_close(copy.deepcopy(network).to(torch.float64)(x.double()).float(), network(x))
    assert_close(torch.export.export(network, (x,)).module()(x), network(x))


def test_voters_can_be_chosen():
    network = make_method("every-layer", voters="all").network
    x = make_batch().inputs
    goodness = network.compute_layer_scores(x)
    for voters, layers in [
        (None, [0, 1, 2]),
        ("after-first", [1, 2]),
        ("last", [2]),
        ([1, 3], [0, 2]),
    ]:
        assert_close(network(x, voters=voters), goodness[layers].sum(0))
    for voters in [0], [4], [], "first", [1.5], 1.5:
        with pytest.raises(SettingsError, match="from 1 to 3"):
            network(x, voters=voters)
    with pytest.raises(SettingsError, match="by goodness, not readout"):
        network(x, "readout")


def test_student_t_is_the_negative_log_density_up_to_a_constant():
    z = torch.linspace(-3, 3, 7)
    density = torch.distributions.StudentT(2.5)
    assert_close(nn.student_t(z, 2.5), density.log_prob(torch.zeros(1)) - density.log_prob(z))
