"""The paper's method: high goodness for inputs with their true label, low with a wrong one."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from fwdfwd.data.batches import Batch
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import Diagnostics, ModelSpec
from fwdfwd.methods.sequential import LayerInputs
from fwdfwd.methods.settings import LayerSelection
from fwdfwd.methods.shared.contrastive_stack import (
    ContrastiveStack,
    StackSettings,
    initialise_layers,
)
from fwdfwd.methods.shared.dense_layers import build_dense_layers
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.networks import Inference
from fwdfwd.nn.two_pass import TwoPassNetwork


class TwoPassSettings(StackSettings):
    method: Literal["two-pass"] = "two-pass"
    voters: LayerSelection = "all"
    label: Literal["overlay", "append"] = "append"
    label_strength: float = Field(4.0, gt=0)
    inference: Inference = "readout"


class TwoPass(ContrastiveStack):
    """Trains the layers on positives and negatives, and the readout on neutral inputs."""

    settings_class = TwoPassSettings
    network: TwoPassNetwork

    @classmethod
    def build_network(cls, settings: TwoPassSettings, spec: ModelSpec) -> TwoPassNetwork:
        class_count = spec.output_size
        if settings.label == "overlay" and class_count >= spec.input_size:
            raise SettingsError(
                f"A label of {class_count} classes would overlay all {spec.input_size} features. "
                "Set label=append."
            )
        input_size = spec.input_size + (class_count if settings.label == "append" else 0)
        layers = build_dense_layers(settings, input_size, adds_inputs=True)
        network = TwoPassNetwork(
            spec.place_layers(initialise_layers(settings, layers, first_sparse_index=1)),
            class_count,
            settings.label,
            settings.label_strength,
            settings.readout_layers,
            settings.voters,
        )
        network.inference = settings.inference
        return network

    def prepare_inputs(self, batch: Batch, state: StepState) -> LayerInputs:
        inputs, labels = batch
        assert isinstance(inputs, Tensor)
        network = self.network
        positives = network.embed(inputs, labels)
        neutrals = network.embed(inputs)
        if "logits" not in self.sampler_parameters:  # The neutral rows share the others' products.
            negatives = network.embed(inputs, self.draw_wrong_labels(labels, state))
            return self.create_layer_inputs(torch.cat([positives, negatives, neutrals]), labels)
        logits, readout_loss = self.train_readout(network.activities(neutrals), labels, state)
        negatives = network.embed(inputs, self.draw_wrong_labels(labels, state, logits=logits))
        layer_inputs = self.create_layer_inputs(torch.cat([positives, negatives]), labels)
        layer_inputs.losses[-1] = readout_loss
        return layer_inputs

    def finish_layers(self, inputs: LayerInputs, state: StepState) -> None:
        if "logits" not in self.sampler_parameters:
            super().finish_layers(inputs, state)

    def select_readout_rows(self, outputs: Tensor, row_count: int) -> Tensor:
        return outputs[2 * row_count :]

    def compute_diagnostics(self, inputs: Tensor, labels: Tensor) -> Diagnostics:
        labelled_inputs = self.network.embed(inputs.repeat(2, 1), labels.flatten())
        diagnostics = self.create_diagnostics(self.network.activities(labelled_inputs))
        if self.network.label == "append":
            return diagnostics
        return diagnostics._replace(labelled_inputs=labelled_inputs.unflatten(0, (2, -1)))
