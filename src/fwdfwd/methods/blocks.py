"""The blocks method: any PyTorch modules, each trained through a head of its own."""

from typing import Literal

import torch
from torch import Tensor

from fwdfwd.methods.base import ModelSpec
from fwdfwd.methods.sequential import LayerInputs, SequentialMethod
from fwdfwd.methods.settings import LayerSelection
from fwdfwd.methods.shared.block_layers import (
    BlockSettings,
    build_blocks,
    differentiate_blocks,
    prepare_block_step,
    use_block_precision,
)
from fwdfwd.methods.shared.causal_layers import NgramMethod, build_token_layers
from fwdfwd.methods.step_state import StepState
from fwdfwd.nn.components import create_component
from fwdfwd.nn.language import LocalTokenNetwork
from fwdfwd.nn.local_sequential import LocalSequential
from fwdfwd.nn.networks import Network


class LocalBlocksSettings(BlockSettings):
    method: Literal["blocks"] = "blocks"
    blocks: str = "dense"
    voters: LayerSelection = "last"


class LocalBlocks(NgramMethod, SequentialMethod):
    """A block's loss is the task's loss of its head's scores."""

    settings_class = LocalBlocksSettings

    @classmethod
    def build_network(cls, settings: LocalBlocksSettings, spec: ModelSpec) -> Network:
        if settings.is_language_model:
            layers = build_token_layers(settings, spec.output_size, has_heads=True)
            network = LocalTokenNetwork(
                spec.place_layers(layers), spec.output_size, settings.voters
            )
            network.get_voting_layers()  # Validates `voters`.
            return network
        blocks, example, reshape = build_blocks(settings, spec)
        sequence = LocalSequential(
            *blocks,
            num_classes=spec.output_size,
            example_input=example,
            head=create_component("head", settings.head),
            voters=settings.voters,
            input_transform=reshape,
        )
        list(spec.place_layers(sequence.layers))
        return sequence

    def train_layer(self, index: int, inputs: LayerInputs, state: StepState) -> LayerInputs:
        rows, targets, losses, _ = inputs
        assert isinstance(rows, Tensor)
        layer = self.network.layers[index]
        optimizer = self.optimizers[index]
        with prepare_block_step(layer, targets), torch.enable_grad():
            with use_block_precision(self.settings, state.device):
                outputs = layer(rows)
                scores, labels = layer.compute_training_scores(outputs, targets)
            loss = self.task.compute_loss(scores.float(), labels, self.settings.smoothing)
            gradients = differentiate_blocks(loss, optimizer.targets)
        optimizer.apply_gradients(gradients, state.factors["learning_rate"])
        losses[index] = loss
        return LayerInputs(outputs.detach(), targets, losses)
