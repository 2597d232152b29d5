"""A custom method's state is checkpointed, or the method is rejected."""

import pytest
import torch
from helpers import train_small
from pipeline_helpers import assert_runs_identical
from torch import nn

import fwdfwd
from fwdfwd.methods import SequentialMethod, build_dense_layers

pytestmark = pytest.mark.usefixtures("empty_registry")


def define_method(add_state):
    class FixedLayers(SequentialMethod):
        @classmethod
        def build_network(cls, settings, spec):
            layers = build_dense_layers(settings, spec.input_size)
            return fwdfwd.nn.BackpropNetwork(layers, spec.output_size)

        def __init__(self, network, settings, spec):
            super().__init__(network, settings, spec)
            self.optimizers.append(self.create_optimizer(network.readout))
            add_state(self)

        def train_layer(self, index, inputs, state):
            return inputs._replace(inputs=self.network.layers[index](inputs.inputs))

        def finish_layers(self, inputs, state):
            with torch.enable_grad():
                logits = self.network.apply_readout(inputs.inputs)
                loss = self.task.compute_loss(logits, inputs.targets)
            gradients = torch.autograd.grad(loss, self.optimizers[-1].targets)
            self.optimizers[-1].apply_gradients(gradients, state.factors["learning_rate"])

    return FixedLayers


def test_a_readout_of_the_last_layer_matches_one_process():
    method = define_method(lambda method: None)
    run = train_small(method=method, processes=2)
    assert run.summary.test_error < 20
    assert_runs_identical(run, train_small(method=method))


def test_a_pipeline_rejects_state_outside_the_layers():
    method = define_method(lambda method: method.register_buffer("means", torch.zeros(2)))
    with pytest.raises(fwdfwd.SettingsError, match=r"means of FixedLayers belongs to no layer"):
        train_small(method=method, processes=2)


def test_an_optimizer_that_checkpoints_would_omit_is_rejected():
    def add_state(method):
        method.decoder = nn.Linear(2, 2)
        method.decoder_optimizers = [method.create_optimizer(method.decoder)]

    with pytest.raises(fwdfwd.SettingsError, match="checkpoints would omit"):
        train_small(method=define_method(add_state))
