"""The baseline: one loss at the output, and its gradient through every layer."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from fwdfwd.data.batches import Batch
from fwdfwd.methods.base import ModelSpec, differentiate_layer
from fwdfwd.methods.shared.block_layers import (
    BlockSettings,
    build_blocks,
    differentiate_blocks,
    prepare_block_step,
    use_block_precision,
)
from fwdfwd.methods.shared.causal_layers import NgramMethod, build_token_head, build_token_layers
from fwdfwd.methods.shared.conv_layers import ConvSettings, build_conv_layers
from fwdfwd.methods.shared.dense_layers import build_dense_layers
from fwdfwd.methods.shared.dropout import apply_dropout
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.blocks import wrap_blocks
from fwdfwd.nn.components import create_component
from fwdfwd.nn.conv import Conv
from fwdfwd.nn.language import BackpropTokenNetwork
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import BackpropNetwork
from fwdfwd.optim.optimizers import Gradient


class BackpropSettings(BlockSettings, ConvSettings):
    method: Literal["backprop"] = "backprop"

    def get_pipeline_obstacle(self) -> str:
        return "backprop's gradient comes from the last layer"

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if not self.blocks:
            del inactive["dropout"]
        return inactive


class Backprop(NgramMethod):
    """Trains dense layers, convolutions or blocks, and an output layer, end to end."""

    settings_class = BackpropSettings
    network: BackpropNetwork
    settings: BackpropSettings

    @classmethod
    def build_network(cls, settings: BackpropSettings, spec: ModelSpec) -> BackpropNetwork:
        if settings.is_language_model:
            token_layers = list(build_token_layers(settings, spec.output_size, has_heads=False))
            token_head = build_token_head(settings, spec.output_size)
            return BackpropTokenNetwork(token_layers, spec.output_size, token_head)
        if settings.blocks:
            wrapped = wrap_blocks(*build_blocks(settings, spec))
            last_layer, example_output = wrapped[-1]
            choice = create_component("head", settings.head)
            head = last_layer.make_head(choice, example_output, spec.output_size)
            return BackpropNetwork([layer for layer, _ in wrapped], spec.output_size, head)
        layers: Iterator[Dense]
        if settings.is_conv and spec.image_shape:
            layers = build_conv_layers(settings, spec.image_shape, Conv)
        else:
            layers = build_dense_layers(settings, spec.input_size)
        return BackpropNetwork(layers, spec.output_size)

    def __init__(self, network: BackpropNetwork, settings: BackpropSettings, spec: ModelSpec):
        super().__init__(network, settings, spec)
        self.optimizers.append(self.create_optimizer(network.readout))

    @torch.enable_grad()
    def train_step(self, batch: Batch, state: StepState) -> Tensor:
        parameters = [parameter for o in self.optimizers for parameter in o.targets]
        compute = self._differentiate_blocks if self.settings.blocks else self._differentiate_layers
        loss, gradients = compute(batch, parameters, state)
        remaining = iter(gradients)
        for optimizer in self.optimizers:
            layer_gradients = list(islice(remaining, len(optimizer.targets)))
            optimizer.apply_gradients(layer_gradients, state.factors["learning_rate"])
        return loss.detach()[None]

    def get_loss_names(self, loss_count: int) -> list[str]:
        return ["output"]

    def _differentiate_layers(
        self, batch: Batch, parameters: Sequence[Tensor], state: StepState
    ) -> tuple[Tensor, list[Gradient]]:
        first_layer, *later_layers = self.network.layers
        preactivations = first_layer.project(batch.inputs)
        outputs = first_layer.activate(preactivations)
        for index, layer in enumerate(later_layers, 1):
            outputs = layer(apply_dropout(outputs, self.settings.dropout, index, state))
        logits = self.network.apply_readout(outputs)
        loss = self.task.compute_loss(logits, batch.labels, self.settings.smoothing)
        return loss, differentiate_layer(loss, parameters, batch.inputs, preactivations)

    def _differentiate_blocks(
        self, batch: Batch, parameters: Sequence[Tensor], state: StepState
    ) -> tuple[Tensor, list[Gradient]]:
        assert isinstance(batch.inputs, Tensor)
        with prepare_block_step(self.network, batch.labels):
            with use_block_precision(self.settings, state.device):
                logits, labels = self.network.compute_training_scores(batch.inputs, batch.labels)
            loss = self.task.compute_loss(logits.float(), labels, self.settings.smoothing)
            return loss, differentiate_blocks(loss, parameters)
