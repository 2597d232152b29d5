"""The layer that wraps any PyTorch module, and the pass that infers its output's shape."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fwdfwd.errors import SettingsError
from fwdfwd.nn.channel_axis import BATCH_NORMS, infer_channel_axis
from fwdfwd.nn.heads import HEAD_NAMES, HEADS, ChannelsFirst, GlobalAveragePool, select_head
from fwdfwd.nn.layers import Layer

BlockLike = nn.Module | Callable[[Tensor], Any]
Head = str | nn.Module | Callable[[Tensor, int], nn.Module]
"""A built-in head's name, a module, or a function of (example output, class count) to a module."""

EXAMPLE_ERRORS = RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError


class BuiltInHead(nn.Sequential):
    """A head from `HEADS`. It takes any dtype, and never modifies its input."""

    def forward(self, outputs: Tensor) -> Tensor:
        is_floating_point = outputs.is_floating_point()
        if not (is_floating_point and _is_autocast_enabled(outputs)):
            outputs = outputs.to(next(self.parameters()).dtype)
        return super().forward(outputs)


class Block(Layer):
    """A layer around any module, with an optional `head` that scores its output.

    `wrap_blocks` creates these, and records the shapes that the properties need.

    Attributes:
        block: The module. It maps one tensor to one tensor, with the rows on the first axis.
        head: Maps the block's output to scores (rows, classes).
        input_transform: Reshapes flat rows for the first block.
        is_first: Whether the inputs are the caller's. The block then gets a copy of them.
    """

    may_modify_inputs = True
    output_shape: torch.Size

    def __init__(
        self,
        block: BlockLike,
        input_transform: Callable[[Tensor], Tensor] | None = None,
        is_first: bool = False,
    ) -> None:
        super().__init__()
        self.is_first = is_first
        self.input_transform = input_transform
        self.block = block
        self.head: nn.Module | None = None
        self.channel_axis = 1

    @property
    def output_size(self) -> int:
        return math.prod(self.output_shape)

    @property
    def summary_size(self) -> int:
        return (1, *self.output_shape)[self.channel_axis] if self.output_shape else 1

    @property
    def multiply_count(self) -> int:
        weight_count = sum(weight.numel() for weight in self.get_hidden_weights())
        return max(1, weight_count) * self.output_size // self.summary_size

    def project(self, inputs: Tensor) -> Tensor:
        if self.is_first:
            inputs = inputs.clone()
        if self.input_transform:
            inputs = self.input_transform(inputs)
        if inputs.dtype == torch.bfloat16 and _is_autocast_enabled(inputs):
            has_parameters = next(self._iterate_block_parameters(), None) is not None
            inputs = inputs if has_parameters else inputs.float()  # NumPy has no bfloat16.
        if self.training and self._is_frozen():
            with _use_eval_mode(filter(_has_running_statistics, _get_submodules(self.block))):
                outputs = self.block(inputs)
        else:
            outputs = self.block(inputs)
        if isinstance(outputs, np.ndarray):
            dtype = inputs.dtype if inputs.is_floating_point() else torch.float32
            return torch.from_numpy(outputs.copy()).to(inputs.device, dtype)
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"A block must return one tensor, got {type(outputs).__name__}. Wrap it in a "
                "module that selects one."
            )
        return outputs

    def activate(self, preactivations: Tensor) -> Tensor:
        return preactivations

    def compute_scores(self, preactivations: Tensor) -> Tensor:
        assert self.head is not None
        # A custom head may work in place, and the next block takes the same tensor.
        is_built_in = isinstance(self.head, BuiltInHead)
        return self.head(preactivations if is_built_in else preactivations.clone())

    def summarise(self, activations: Tensor) -> Tensor:
        return GlobalAveragePool()(ChannelsFirst(self.channel_axis)(activations))

    def split_units(self, activations: Tensor) -> Tensor:
        return ChannelsFirst(self.channel_axis)(activations).movedim(1, -1).flatten(0, -2)

    def get_hidden_weights(self) -> list[Tensor]:
        return [
            parameter
            for module in _get_submodules(self.block)
            if not isinstance(module, nn.Embedding)
            for name, parameter in module.named_parameters(recurse=False)
            if "weight" in name and parameter.ndim > 1
        ]

    def is_bias(self, name: str) -> bool:
        return self.get_parameter(name).ndim < 2  # This includes the scales of normalisations.

    def make_head(self, head: Head, example_output: Tensor, class_count: int) -> nn.Module:
        """Return the module that `head` describes, after checking the shape of its scores."""
        if isinstance(head, nn.Module):
            module = head
        elif isinstance(head, str) and head in HEAD_NAMES:
            adapter = ChannelsFirst(self.channel_axis)
            example = adapter(example_output)
            name = select_head(example, self.multiply_count) if head == "auto" else head
            module = BuiltInHead(adapter, HEADS[name](example, class_count))
            if example.dtype == torch.float64 or not _is_autocast_enabled(example):
                module.to(example.dtype)
        elif callable(head):
            module = head(example_output, class_count)
        else:
            raise SettingsError(
                f"head must be a module, a function or one of {', '.join(HEAD_NAMES)}, "
                f"got {head!r}."
            )
        if not isinstance(module, nn.Module):
            raise SettingsError(
                f"A head function must return an nn.Module, got {type(module).__name__}."
            )
        module.to(example_output.device)
        scores = _run_example(module, example_output, "A head")
        check_scores(scores, example_output, class_count)
        return module

    def _iterate_block_parameters(self) -> Iterator[Tensor]:
        return self.block.parameters() if isinstance(self.block, nn.Module) else iter(())

    def _is_frozen(self) -> bool:
        """Return whether the block has parameters, of which none requires a gradient."""
        has_parameters = False
        for parameter in self._iterate_block_parameters():
            if parameter.requires_grad:
                return False
            has_parameters = True
        return has_parameters


def check_scores(scores: object, outputs: Tensor, class_count: int) -> None:
    """Reject a head's `scores` for a block's `outputs`, unless they are (rows, `class_count`)."""
    expected_shape = len(outputs), class_count
    actual = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
    if actual != expected_shape:
        raise SettingsError(
            f"A head must return scores of shape {expected_shape} for an input of shape "
            f"{tuple(outputs.shape)}, got {actual}."
        )


@contextmanager
def allow_single_row(network: nn.Module, row_count: int) -> Iterator[None]:
    """Let a batch norm use its running statistics if a batch has one value for each channel."""

    def select_mode(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        norm.training = norm.training and arguments[0].numel() > arguments[0].shape[1]

    modules = network.modules() if row_count == 1 else ()
    norms = [module for module in modules if isinstance(module, BATCH_NORMS) and module.training]
    handles = [norm.register_forward_pre_hook(select_mode) for norm in norms]
    try:
        yield
    finally:
        for norm, handle in zip(norms, handles, strict=True):
            handle.remove()
            norm.training = True


def wrap_blocks(
    blocks: Iterable[BlockLike],
    example_input: Tensor,
    input_transform: Callable[[Tensor], Tensor] | None = None,
) -> list[tuple[Block, Tensor]]:
    """Wrap each block, and run it once in eval mode, which leaves batch statistics unchanged.

    Args:
        blocks: Modules or functions, in order.
        example_input: A batch, of shape (rows, ...).
        input_transform: Applied before the first block.

    Returns:
        Each layer, without a head, and its output for `example_input`.
    """
    if not (example_input.ndim and len(example_input)):
        raise SettingsError(
            "example_input must be a batch with at least one row, got shape "
            f"{tuple(example_input.shape)}."
        )
    # With one row, a block that drops the first axis could pass for one that keeps it.
    inputs = torch.cat([example_input] * 2) if len(example_input) == 1 else example_input
    wrapped: list[tuple[Block, Tensor]] = []
    previous = None
    for number, block in enumerate(blocks, 1):
        if not callable(block):
            raise SettingsError(
                f"Block {number} must be an nn.Module or a function, got {type(block).__name__}. "
                "Pass each block as a separate argument, as in LocalSequential(*blocks)."
            )
        layer = Block(block) if previous else Block(block, input_transform, is_first=True)
        outputs = _run_example(layer, inputs, f"Block {number}", layer.input_transform)
        if outputs.shape[:1] != inputs.shape[:1]:
            raise SettingsError(
                f"Block {number} must keep the {len(inputs)} rows on the first axis, got an "
                f"output of shape {tuple(outputs.shape)}."
            )
        _reject_mixed_rows(layer, inputs, number)
        layer.output_shape = outputs.shape[1:]
        layer.channel_axis = infer_channel_axis(_get_submodules(block), outputs, previous)
        wrapped.append((layer, outputs))
        previous = layer
        inputs = outputs
    if not wrapped:
        raise SettingsError("At least one block is required.")
    return wrapped


def _reject_mixed_rows(layer: Block, inputs: Tensor, number: int) -> None:
    """Catch a sequence module that treats the rows as its time axis, as PyTorch's do by default."""
    if all(getattr(module, "batch_first", True) for module in layer.modules()):
        return
    changed = inputs[:2].clone()
    pattern = torch.arange(changed[0].numel(), device=inputs.device).view(changed[0].shape) % 2
    changed[0] = changed[0] + pattern if inputs.is_floating_point() else changed[0] == 0
    before, after = (_run_example(layer, x, f"Block {number}")[1] for x in (inputs[:2], changed))
    if not torch.allclose(before.double(), after.double(), atol=1e-5):
        raise SettingsError(
            f"In block {number}, one row's output depends on other rows. Create its attention or "
            "recurrent layers with batch_first=True."
        )


def _run_example(
    module: nn.Module,
    inputs: Tensor,
    name: str,
    input_transform: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """Call `module` on a copy of `inputs` in eval mode. An error message calls it `name`."""
    try:
        with _use_eval_mode(module.modules()), torch.no_grad():
            return module(inputs.clone())
    except EXAMPLE_ERRORS as error:
        inputs = input_transform(inputs) if input_transform else inputs
        raise SettingsError(
            f"{name} fails on an input of shape {tuple(inputs.shape)} and dtype {inputs.dtype}: "
            f"{error}"
        ) from error
    finally:
        torch.clear_autocast_cache()  # A weight that was cast here would get no gradient later.


def _get_submodules(block: BlockLike) -> list[nn.Module]:
    return list(block.modules()) if isinstance(block, nn.Module) else []


def _has_running_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)


def _is_autocast_enabled(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


@contextmanager
def _use_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Clear the `training` flags, without `eval`, whose overrides may change a module's weights."""
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
