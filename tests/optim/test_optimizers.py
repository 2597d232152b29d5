import copy

import pytest
import torch
from torch.testing import assert_close

from fwdfwd.nn import Dense
from fwdfwd.optim.optimizers import SGD, Adam, Muon


@pytest.fixture(autouse=True)
def _seed_global_rng():
    torch.manual_seed(0)


@pytest.mark.parametrize("optimizer_class", [Adam, SGD])
def test_optimizers_match_pytorch(optimizer_class):
    layer = Dense(5, 4).double()
    reference = copy.deepcopy(layer)
    optimizer = optimizer_class(layer, learning_rate=0.1, bias_learning_rate=0.4, weight_decay=0.3)
    groups = [
        {"params": [reference.weight], "lr": 0.05, "weight_decay": 0.3},
        {"params": [reference.bias], "lr": 0.2, "weight_decay": 0},
    ]
    if optimizer_class is Adam:
        reference_optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-12)
    else:
        reference_optimizer = torch.optim.SGD(groups, momentum=0.9, dampening=0.9)
        for parameter in reference.parameters():
            reference_optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    for _ in range(5):
        for parameter in reference.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.apply_gradients([p.grad.clone() for p in reference.parameters()], 0.5)
        reference_optimizer.step()
    assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("optimizer_class", [Adam, SGD])
def test_bfloat16_kernels_take_the_same_steps_and_keep_a_cast_copy(optimizer_class):
    layer = Dense(300, 250)
    reference = copy.deepcopy(layer)
    optimizer = optimizer_class(layer, 0.1, 0.4, 0.3, torch.bfloat16)
    reference_optimizer = optimizer_class(reference, 0.1, 0.4, 0.3)
    for _ in range(5):
        gradients = [torch.randn_like(parameter).bfloat16() for parameter in layer.parameters()]
        optimizer.apply_gradients(gradients, 0.5)
        reference_optimizer.apply_gradients(gradients, 0.5)
    assert_close(layer.state_dict(), reference.state_dict())
    assert_close(optimizer.state_dict(), reference_optimizer.state_dict())
    bfloat16_inputs = torch.ones(1, 300, dtype=torch.bfloat16)
    assert layer.get_weight(bfloat16_inputs) is layer.weight_bfloat16
    assert layer.weight_bfloat16.equal(layer.weight.bfloat16())
    optimizer.drop_cast_copies()
    assert layer.get_weight(bfloat16_inputs) is layer.weight


@pytest.mark.parametrize("optimizer_class", [Adam, Muon, SGD])
def test_a_tensor_rate_factor_gives_the_steps_of_a_number(optimizer_class):
    layer = Dense(5, 4)
    reference = copy.deepcopy(layer)
    gradients = [torch.randn_like(parameter) for parameter in layer.parameters()]
    optimizer_class(layer, 0.1, 0.4, 0.3).apply_gradients(gradients, torch.tensor(0.3))
    optimizer_class(reference, 0.1, 0.4, 0.3).apply_gradients(gradients, 0.3)
    assert_close(layer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("optimizer_class", [Adam, Muon, SGD])
def test_a_parameter_without_a_gradient_does_not_decay(optimizer_class):
    layer = Dense(5, 4)
    weight = layer.weight.detach().clone()
    optimizer = optimizer_class(layer, 0.1, 0.1, 0.3)
    optimizer.apply_gradients([None, torch.ones(4)], 1.0)
    assert layer.weight.equal(weight)
    assert layer.bias.all()
    with pytest.raises(ValueError, match="Expected 2 gradients, got 1"):
        optimizer.apply_gradients([None], 1.0)


def test_flushing_zeroes_only_the_moments_that_have_decayed():
    optimizer = Adam(Dense(2, 2), 0.1, 0.1, 0)
    for step in range(700):
        optimizer.apply_gradients([torch.full((2, 2), float(step == 0)), torch.ones(2)], 1)
    assert optimizer.mean_0.all()
    optimizer.flush_denormals()
    assert not optimizer.mean_0.any()
    assert optimizer.mean_1.all()
    assert optimizer.steps == 700


@pytest.mark.parametrize("shape", [(60, 8), (8, 60)])
def test_muon_equalises_the_singular_values_of_a_step(shape):
    layer = Dense(*shape)
    left, _, right = torch.linalg.svd(torch.randn(shape), False)
    initial_weight = layer.weight.detach().clone()
    gradient = left * torch.linspace(1, 10, 8) @ right
    Muon(layer, 0.01, 0.01, 0).apply_gradients([gradient, torch.ones(shape[1])], 1.0)
    singular_values = (left.T @ (initial_weight - layer.weight.detach()) @ right.T).diagonal()
    assert_close(singular_values, torch.full([8], 0.002 * 60**0.5), rtol=0.35, atol=0)
    assert_close(layer.bias.detach(), torch.full([shape[1]], -0.01))
