"""Learning without labels: high goodness for real rows, low for mixtures of two."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.core.strict import PositiveInt
from fwdfwd.data.batches import Batch
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import Diagnostics, ModelSpec
from fwdfwd.methods.sequential import LayerInputs
from fwdfwd.methods.shared.contrastive_stack import (
    ContrastiveStack,
    StackSettings,
    initialise_layers,
)
from fwdfwd.methods.shared.dense_layers import build_dense_layers
from fwdfwd.methods.step_state import Progress, StepState
from fwdfwd.nn.networks import ReadoutNetwork

MIN_REFIT_STEPS = 300


class UnsupervisedSettings(StackSettings):
    samplers: ClassVar[tuple[str, ...]] = "hybrid", "self-contrast"
    needs_labels: ClassVar[bool] = False

    method: Literal["unsupervised"] = "unsupervised"
    negatives: str = "self-contrast"
    readout_epochs: PositiveInt = 10

    def get_pixel_requirements(self) -> list[str]:
        requirements = super().get_pixel_requirements()
        return [*requirements, "negatives=hybrid"] if self.negatives == "hybrid" else requirements


class Unsupervised(ContrastiveStack):
    """No label reaches a layer. The readout trains with the layers, and is refitted at the end."""

    settings_class = UnsupervisedSettings
    settings: UnsupervisedSettings

    @classmethod
    def build_network(cls, settings: UnsupervisedSettings, spec: ModelSpec) -> ReadoutNetwork:
        layers = build_dense_layers(settings, spec.input_size)
        layers = spec.place_layers(initialise_layers(settings, layers, first_sparse_index=0))
        return ReadoutNetwork(layers, spec.output_size, settings.readout_layers)

    def __init__(
        self, network: ReadoutNetwork, settings: UnsupervisedSettings, spec: ModelSpec
    ) -> None:
        super().__init__(network, settings, spec)
        self.image_shape = spec.image_shape
        self.mixes_at_each_layer = settings.negatives == "self-contrast"

    def count_refit_epochs(self, labelled_batch_count: int) -> int:
        return max(self.settings.readout_epochs, -(-MIN_REFIT_STEPS // labelled_batch_count))

    def start_step(self, progress: Progress) -> None:
        super().start_step(progress)
        if progress.is_refit and progress.step == 0:
            for tensor in *self.network.readout.parameters(), *self.readout_optimizer.buffers():
                tensor.detach().zero_()

    def prepare_inputs(self, batch: Batch, state: StepState) -> LayerInputs:
        inputs, labels = batch
        assert isinstance(inputs, Tensor)
        if state.phase.trainable_layers:
            inputs = self._add_input_negatives(inputs, state)
        return self.create_layer_inputs(inputs, labels)

    def add_negatives(self, inputs: Tensor, row_count: int) -> Tensor:
        if not self.mixes_at_each_layer:
            return inputs
        return torch.cat([inputs[:row_count], self.sampler(inputs[:row_count])])

    def select_readout_rows(self, outputs: Tensor, row_count: int) -> Tensor:
        return outputs[:row_count]

    def finish_layers(self, inputs: LayerInputs, state: StepState) -> None:
        if self.network.output_size:
            super().finish_layers(inputs, state)

    def compute_diagnostics(self, inputs: Tensor, labels: Tensor) -> Diagnostics:
        # Adjacent rows are mixed, and in sorted data they would have the same class.
        order = torch.randperm(len(inputs), generator=rng.make_generator(0, "report"))
        outputs = self._add_input_negatives(inputs[order], self.state)
        activations = []
        for layer in self.network.layers:
            outputs = layer(self.add_negatives(outputs, len(inputs)))
            activations.append(outputs)
        return self.create_diagnostics(activations)

    def _add_input_negatives(self, inputs: Tensor, state: StepState) -> Tensor:
        if self.mixes_at_each_layer:
            return inputs
        negatives = self.draw_negatives(inputs, state, picture=self.image_shape)
        if negatives.shape != inputs.shape:
            raise SettingsError(
                f"{self.settings.negatives} must keep the rows' shape, {tuple(inputs.shape)}, but "
                f"gave {tuple(negatives.shape)}."
            )
        return torch.cat([inputs, negatives])
