"""The settings and the builder of a network of arbitrary PyTorch modules."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fwdfwd.core import rng
from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.dataset import Split
from fwdfwd.errors import SettingsError
from fwdfwd.kernels.convolution import use_exact_cudnn
from fwdfwd.methods.base import ModelSpec
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.shared.causal_layers import CausalSettings, build_series_blocks
from fwdfwd.methods.shared.dense_layers import check_weight_count
from fwdfwd.nn.blocks import allow_single_row
from fwdfwd.nn.components import create_component, filter_arguments, find_component
from fwdfwd.optim.optimizers import Gradient

EXAMPLE_ROWS = 3
MAX_INDEX = 1 << 24  # Batches are float32, which rounds larger integers.
BlockInput = Literal["auto", "images", "floats", "indices"]


class BlockSettings(CausalSettings):
    supports_regression = True

    block_input: BlockInput = "auto"

    @property
    def uses_widths(self) -> bool:
        return self.blocks in (None, "dense", "causal")

    @property
    def uses_global_rng(self) -> bool:
        return bool(self.blocks) or super().uses_global_rng

    @property
    def input_dtype(self) -> torch.dtype:
        return torch.float32 if self.blocks else super().input_dtype  # Blocks use autocast.

    def get_pixel_requirements(self) -> list[str]:
        requirements = super().get_pixel_requirements()
        is_images = self.blocks and self.block_input == "images"
        return [*requirements, "block_input=images"] if is_images else requirements

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if self.blocks is None:
            return inactive | dict.fromkeys(
                ["blocks", "block_input", "head"], "there are no blocks"
            )
        keys = ["layer", "normalisation"]
        if self.uses_widths:
            keys.append("block_input")
        else:
            keys.append("widths")
        if self.blocks != "dense":
            keys += ["activation", "select", "components"]
        return inactive | dict.fromkeys(keys, f"blocks is {self.blocks}")

    def check_data(self, train: Split) -> None:
        super().check_data(train)
        if self.blocks and self.is_sparse:
            raise SettingsError(
                "blocks need dense inputs. For text, set vectors=word2vec, or to a file."
            )
        if self.blocks and self.auto and not self.uses_widths:
            raise SettingsError(f"{min(self.auto)} cannot be auto with custom blocks.")

    def resolve_for_data(self, train: Split) -> dict[str, Any]:
        """8-bit images go channels first, and an embedding takes indices. Other rows stay as is."""
        if self.uses_widths:
            return super().resolve_for_data(train)
        block_input = self.block_input
        if block_input == "auto" and train.form == "numbers" and _takes_indices(self, train):
            block_input = "indices"
        elif block_input == "auto":
            is_pixels = train.kind == "images" and train.x[:1].dtype == np.uint8
            block_input = "images" if is_pixels else "floats"
        if block_input == "indices":
            if np.max(train.x[:]) > MAX_INDEX:
                raise SettingsError(f"block_input=indices takes values up to {MAX_INDEX:,}.")
            return {"block_input": block_input, "scaling": "none", "gamma": 1.0, "noise": 0.0}
        return {"block_input": block_input}


@dataclass(frozen=True)
class InputReshape:
    """Restores flat rows of features to the shape and dtype that the first block takes."""

    shape: tuple[int, ...]
    image_shape: ImageShape | None = None
    is_indices: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        if self.image_shape:
            # A block may call `view`, which needs the standard strides. With one channel,
            # `contiguous` would keep channels-last ones.
            return self.image_shape.to_planes(rows).clone(memory_format=torch.contiguous_format)
        rows = rows.reshape(-1, *self.shape)
        return rows.long() if self.is_indices else rows


def build_blocks(
    settings: BlockSettings, spec: ModelSpec
) -> tuple[list[Any], Tensor, InputReshape]:
    """Return new blocks on the CPU, an example batch of flat rows, and the rows' reshaping."""
    example = torch.zeros(EXAMPLE_ROWS, spec.input_size)
    if settings.is_causal:
        shape = spec.row_shape[0], math.prod(spec.row_shape[1:])
        return build_series_blocks(settings, *shape), example, InputReshape(shape)
    if settings.uses_widths:
        return (
            _build_dense_blocks(settings, spec.input_size),
            example,
            InputReshape(example.shape[1:]),
        )
    reshape = InputReshape(
        spec.row_shape,
        spec.image_shape if settings.block_input == "images" else None,
        settings.block_input == "indices",
    )
    return _create_custom_blocks(settings, tuple(reshape(example).shape[1:])), example, reshape


@contextmanager
def use_block_precision(settings: Settings, device: torch.device) -> Iterator[None]:
    """Run a forward pass in the setting `precision`, through autocast."""
    is_bfloat16 = settings.precision == "bfloat16" and device.type != "meta"
    device_type = device.type if is_bfloat16 else "cpu"
    with torch.autocast(device_type, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False):
        yield


@contextmanager
def prepare_block_step(network: nn.Module, targets: Tensor) -> Iterator[None]:
    """Make cuDNN deterministic, and let batch norms take a batch of one row."""
    cudnn_options = use_exact_cudnn() if targets.is_cuda else nullcontext()
    with cudnn_options, allow_single_row(network, len(targets)):
        yield


def differentiate_blocks(loss: Tensor, parameters: Sequence[Tensor]) -> list[Gradient]:
    """Return a gradient for each parameter, or None if `loss` does not depend on it."""
    if not (loss.requires_grad and parameters):
        return [None] * len(parameters)
    return list(torch.autograd.grad(loss, parameters, allow_unused=True))


def _build_dense_blocks(settings: BlockSettings, input_size: int) -> list[Any]:
    sizes = [input_size, *settings.widths]
    check_weight_count(sizes)
    return [
        _DenseBlock(inputs, width, create_component("activation", settings.activation))
        for inputs, width in pairwise(sizes)
    ]


class _DenseBlock(nn.Module):
    def __init__(self, input_size: int, width: int, activation: Any) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size, width)
        self.norm = nn.LayerNorm(width)
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        return self.activation(self.norm(self.linear(inputs)))


def _create_custom_blocks(settings: BlockSettings, input_shape: tuple[int, ...]) -> list[Any]:
    blocks = create_component("blocks", str(settings.blocks))
    if not isinstance(blocks, nn.Module):
        blocks = blocks(**filter_arguments(blocks, input_shape=input_shape))
    if not isinstance(blocks, Iterable):
        raise SettingsError(
            "blocks must be a list of modules, or a function that returns one, got "
            f"{type(blocks).__name__}. List the modules that should each learn locally."
        )
    blocks = list(blocks)
    # A function may return modules that the user keeps, or that another network has.
    if not isinstance(find_component("blocks", str(settings.blocks)), nn.Module):
        blocks = copy.deepcopy(blocks)
    for block in blocks:
        if isinstance(block, nn.Module):
            block.to("cpu", torch.float32)
            for parameter in block.parameters():  # The fused optimizer steps require this layout.
                if not nn.parameter.is_lazy(parameter):
                    parameter.data = parameter.data.contiguous()
    return blocks


def _takes_indices(settings: BlockSettings, train: Split) -> bool:
    sample = train.x[:100]
    if not (isinstance(sample, np.ndarray) and sample.ndim <= 2 and (sample % 1 == 0).all()):
        return False
    with rng.fork_global_rng(settings.seed, "own layers"), torch.no_grad():
        first_block = next(iter(_create_custom_blocks(settings, train.x.shape[1:])), None)
        if not isinstance(first_block, nn.Module):
            return False
        if not any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in first_block.modules()):
            return False
        try:  # The embedding may be of positions, beside a layer that needs floats.
            first_block.eval()(torch.zeros(EXAMPLE_ROWS, *sample.shape[1:], dtype=torch.int64))
        except RuntimeError:
            return False
    return True
