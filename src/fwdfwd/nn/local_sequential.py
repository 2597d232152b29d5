"""`LocalSequential`: ordinary PyTorch modules, each trained by a loss of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.errors import SettingsError
from fwdfwd.nn.blocks import Block, BlockLike, Head, allow_single_row, check_scores, wrap_blocks
from fwdfwd.nn.networks import EveryLayerNetwork, LayerChoice

DEFAULT_HEAD = "auto"


class LocalSequential(EveryLayerNetwork):
    """A sequence of blocks, each with a head and a loss. No gradient crosses blocks.

    `model(x)` returns scores of shape (rows, num_classes). A block without trainable parameters,
    or whose output has no gradient, is a black box: only its head learns. A block whose parameters
    are all frozen also keeps its batch statistics.

    Args:
        blocks: Modules or functions. Each maps one tensor to one tensor of any rank, with the rows
            on the first axis. They are used as they are, and not copied.
        num_classes: The number of scores for each row.
        example_input: A batch for the first block, from which the heads' shapes are inferred.
        head: The head of every block, or a sequence with one for each. A head is "auto", "linear",
            "mlp", "conv", "pyramid", a module from the block's output to scores, or a function
            from (example output, num_classes) to such a module.
        loss: A function from (scores, targets) to a scalar.
        voters: The blocks whose scores `model(x)` sums: "last", "all", "after-first", or numbers
            that start at 1.
        input_transform: A function that is applied before the first block.

    Attributes:
        layers: One for each block, with the replaceable attributes `block` and `head`.
    """

    layers: Sequence[Block]

    def __init__(
        self,
        *blocks: BlockLike,
        num_classes: int,
        example_input: Tensor,
        head: Head | Sequence[Head] = DEFAULT_HEAD,
        loss: Callable[[Tensor, Any], Tensor] = F.cross_entropy,
        voters: LayerChoice = "last",
        input_transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if num_classes < 1:
            raise SettingsError(f"num_classes must be 1 or more, got {num_classes}.")
        if not isinstance(example_input, Tensor):
            raise SettingsError(
                f"example_input must be a Tensor, got {type(example_input).__name__}."
            )
        wrapped = wrap_blocks(blocks, example_input, input_transform)
        heads = _expand_heads(head, len(wrapped))
        for (layer, example_output), choice in zip(wrapped, heads, strict=True):
            layer.head = layer.make_head(choice, example_output, num_classes)
        super().__init__([layer for layer, _ in wrapped], num_classes, voters)
        self.get_voting_layers()  # Validates `voters`.
        self.loss = loss

    def accumulate_gradients(
        self, inputs: Tensor, targets: Any, scaler: torch.amp.GradScaler | None = None
    ) -> Tensor:
        """Run each block once, and add the gradient of its own loss to its parameters' `grad`.

        Each block's graph is freed before the next block runs. If a batch of one row gives a batch
        norm one value for each channel, that uses its running statistics.

        Args:
            inputs: A batch for the first block, of shape (rows, ...).
            targets: The second argument of `loss`: by default, class indices of shape (rows,).
            scaler: Scales the losses for float16 autocast.

        Returns:
            Each block's loss, detached, of shape (blocks,).
        """
        losses = []
        with allow_single_row(self, len(inputs)), torch.enable_grad():
            for layer in self.layers:
                inputs, loss = self._backpropagate_block(layer, inputs.detach(), targets, scaler)
                losses.append(loss)
        return torch.stack(losses)

    def _backpropagate_block(
        self, layer: Block, inputs: Tensor, targets: Any, scaler: torch.amp.GradScaler | None
    ) -> tuple[Tensor, Tensor]:
        """Return the detached output and loss, so that no reference to the graph remains."""
        outputs = layer(inputs)
        scores = layer.compute_scores(outputs)
        check_scores(scores, outputs, self.output_size)
        loss = self.loss(scores, targets)
        if loss.ndim:
            raise SettingsError(f"loss must return a scalar, got shape {tuple(loss.shape)}.")
        if loss.requires_grad:
            # PyTorch requires that backward passes run outside autocast.
            with torch.autocast(loss.device.type, enabled=False):
                (loss if scaler is None else scaler.scale(loss)).backward()
        return outputs.detach(), loss.detach()


def _expand_heads(head: Head | Sequence[Head], block_count: int) -> list[Head]:
    if isinstance(head, list | tuple | nn.ModuleList):
        if len(head) != block_count:
            raise SettingsError(f"head lists {len(head)} heads for {block_count} blocks.")
        return list(head)
    if isinstance(head, nn.Module):
        raise SettingsError(
            "One head module would be shared between blocks. Pass a list with a head for each "
            "block, or a function of (example_output, num_classes) that creates one."
        )
    return [head] * block_count  # type: ignore[list-item]
