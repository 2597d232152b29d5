"""The recurrent method: a layer's loss at every time step, and no gradient through time."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from fwdfwd.core.strict import PositiveInt, UnitInterval
from fwdfwd.data.batches import Batch
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import Diagnostics, ModelSpec, differentiate
from fwdfwd.methods.settings import LayerSelection
from fwdfwd.methods.shared.contrast import ContrastiveMethod, ContrastSettings
from fwdfwd.methods.shared.dense_layers import (
    check_weight_count,
    get_layer_class,
    get_layer_options,
)
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.networks import Inference
from fwdfwd.nn.recurrent import RecurrentDense, RecurrentNetwork


class RecurrentSettings(ContrastSettings):
    method: Literal["recurrent"] = "recurrent"
    voters: LayerSelection = "all"
    time_steps: Annotated[PositiveInt, Field(le=100)] = 2
    damping: UnitInterval = 0.3
    inference: Inference = "goodness"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.order != "together":
            raise SettingsError("A recurrent layer needs the one above it, so set order=together.")
        return self

    def get_pipeline_obstacle(self) -> str:
        return "a recurrent layer takes input from the one above it"

    def get_inactive_settings(self) -> dict[str, str]:
        keys = ["time_steps", "damping"] if self.depth == 1 else []
        return super().get_inactive_settings() | dict.fromkeys(keys, "there is only one layer")


class Recurrent(ContrastiveMethod):
    """Unrolls each row with its true label and a wrong one. The readout selects hard negatives."""

    settings_class = RecurrentSettings
    network: RecurrentNetwork

    @classmethod
    def build_network(cls, settings: RecurrentSettings, spec: ModelSpec) -> RecurrentNetwork:
        layer_class = get_layer_class(settings, RecurrentDense)
        sizes = [spec.input_size, *settings.widths, spec.output_size]
        check_weight_count(sizes, multiplier=2)
        layers = [
            layer_class(*sizes[index : index + 3], **get_layer_options(settings, index))
            for index in range(settings.depth)
        ]
        network = RecurrentNetwork(
            layers,
            spec.output_size,
            settings.time_steps,
            settings.damping,
            settings.readout_layers,
            settings.voters,
        )
        network.inference = settings.inference
        return network

    def train_step(self, batch: Batch, state: StepState) -> Tensor:
        inputs, labels = batch
        assert isinstance(inputs, Tensor)
        network = self.network
        initial_states = network.activities(inputs)
        logits, readout_loss = self.train_readout(initial_states, labels, state)
        candidates = torch.stack([labels, self.draw_wrong_labels(labels, state, logits=logits)])
        step_losses: list[list[Tensor]] = [[] for _ in network.layers]
        with torch.enable_grad():
            for index, activations in network.unroll(inputs, candidates, initial_states):
                goodness = network.layers[index].compute_goodness(activations)
                step_losses[index].append(self.compute_layer_loss(index, goodness.unbind(), state))
            losses = [torch.stack(by_step).mean() for by_step in step_losses]
        for loss, optimizer in zip(losses, self.optimizers, strict=True):
            gradients = differentiate(loss, optimizer.targets)
            optimizer.apply_gradients(gradients, state.factors["learning_rate"])
        return torch.stack([*losses, readout_loss])

    def compute_diagnostics(self, inputs: Tensor, labels: Tensor) -> Diagnostics:
        diagnostics = super().compute_diagnostics(inputs, labels)
        final_states = dict(self.network.unroll(inputs, labels, diagnostics.activations))
        return diagnostics._replace(activations=[final_states[i] for i in sorted(final_states)])
