"""A causal transformer block: no position's output depends on a later position."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.errors import SettingsError

CONVOLVED_POSITIONS = 2  # The earlier positions that the convolution adds to each.
ROTARY_BASE = 1000
EMBEDDED_STRIDES = 4


@dataclass
class BlockCache:
    """What a `CausalBlock` retains of earlier positions. An empty one starts a sequence.

    Attributes:
        inputs: The block's latest inputs, (rows, positions, width).
        keys: Shape (rows, heads, positions, head_width). They are stored unrotated, so that no
            angle grows with the length of the sequence.
        values: The same shape.
    """

    inputs: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None


class CausalBlock(nn.Module):
    """A short convolution, attention and a feed-forward layer, each added to its input.

    Attention has rotary positions, and the feed-forward layer's activation is the squared ReLU.
    Inputs and outputs have shape (rows, positions, width), and the outputs are normalised.

    Args:
        width: The number of features at each position.
        span: Each position attends to this many: itself, and those before it.
        head_count: The number of attention heads. Each gets an even share of `width`.
        expansion: The ratio of the feed-forward layer's width to `width`.
        dropout: The dropout probability of both layers' outputs.
    """

    rotation: Tensor

    def __init__(
        self,
        width: int,
        span: int,
        head_count: int = 2,
        expansion: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if width % (2 * head_count):
            raise SettingsError(
                f"The width {width} must be a multiple of {2 * head_count}, so that each of the "
                f"{head_count} attention heads has an even width."
            )
        self.span = span
        self.head_count = head_count
        self.dropout = dropout
        self.convolution = nn.Parameter(torch.zeros(CONVOLVED_POSITIONS, width))
        self.attention_input = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.expansion = nn.Linear(width, expansion * width, bias=False)
        self.contraction = nn.Linear(expansion * width, width, bias=False)
        nn.init.zeros_(self.attention_output.weight)
        nn.init.zeros_(self.contraction.weight)
        rotation = _compute_rotation(2 * span, width // head_count)
        self.register_buffer("rotation", rotation, persistent=False)

    def forward(self, inputs: Tensor, cache: BlockCache | None = None) -> Tensor:
        """Return the outputs for `inputs`, which follow the positions in `cache`, and update it."""
        cache = cache or BlockCache()
        stream = self._convolve(inputs, cache)
        stream = stream + self._apply_dropout(self._attend(_normalise(stream), cache))
        activations = _SquaredRelu.apply(self.expansion(_normalise(stream)))
        stream = stream + self._apply_dropout(self.contraction(activations))
        return _normalise(stream)

    def _convolve(self, inputs: Tensor, cache: BlockCache) -> Tensor:
        if cache.inputs is None:
            padded = F.pad(inputs, (0, 0, CONVOLVED_POSITIONS, 0))
        else:
            padded = torch.cat([cache.inputs, inputs], 1)
        cache.inputs = padded[:, -CONVOLVED_POSITIONS:]
        outputs = inputs
        for start, weight in enumerate(self.convolution.unbind()):
            outputs = torch.addcmul(outputs, weight, padded[:, start : start + inputs.shape[1]])
        return outputs

    def _attend(self, inputs: Tensor, cache: BlockCache) -> Tensor:
        projections = self.attention_input(inputs).unflatten(-1, (3, self.head_count, -1))
        queries, keys, values = projections.permute(2, 0, 3, 1, 4).unbind()
        if cache.keys is not None and cache.values is not None:
            keys = torch.cat([cache.keys, keys], 2)
            values = torch.cat([cache.values, values], 2)
        retained = slice(max(0, keys.shape[2] + 1 - self.span), None)
        cache.keys = keys[:, :, retained]
        cache.values = values[:, :, retained]

        query_count = queries.shape[2]
        past_count = keys.shape[2] - query_count
        if query_count == 1 or (query_count <= self.span and not past_count):
            rotated = self._rotate(queries, past_count), self._rotate(keys, 0)
            attended = F.scaled_dot_product_attention(*rotated, values, is_causal=not past_count)
        else:
            attended = self._attend_in_chunks(queries, keys, values)
        return self.attention_output(attended.transpose(1, 2).flatten(2))

    def _attend_in_chunks(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each chunk of `span` queries sees its own keys and the chunk before: a linear cost."""
        span = self.span
        query_count = queries.shape[2]
        end_padding = -query_count % span
        start_padding = span + query_count - keys.shape[2]

        def divide(vectors: Tensor, padding: int) -> Tensor:
            padded = F.pad(vectors, (0, 0, padding, end_padding))
            return padded.flatten(0, 1).unflatten(1, (-1, span))

        def pair(chunks: Tensor) -> Tensor:
            return torch.cat([chunks[:, :-1], chunks[:, 1:]], 2)

        query_chunks = divide(queries, 0)
        band = queries.new_ones(span, 2 * span, dtype=torch.bool).tril(span).triu(1)
        mask = band.repeat(1, query_chunks.shape[1], 1, 1)
        mask[:, 0, :, :start_padding] = False
        attended = F.scaled_dot_product_attention(
            self._rotate(query_chunks, span),
            self._rotate(pair(divide(keys, start_padding)), 0),
            pair(divide(values, start_padding)),
            mask,
        )
        return attended.flatten(1, 2)[:, :query_count].unflatten(0, queries.shape[:2])

    def _rotate(self, vectors: Tensor, first_position: int) -> Tensor:
        positions = slice(first_position, first_position + vectors.shape[2])
        cosines, sines = self.rotation[:, positions].to(vectors.dtype).unbind()
        return torch.addcmul(vectors * cosines, vectors.roll(vectors.shape[3] // 2, 3), sines)

    def _apply_dropout(self, values: Tensor) -> Tensor:
        return F.dropout(values, self.dropout) if self.training and self.dropout else values


class SeriesEmbedding(nn.Module):
    """Maps a time series (rows, steps, channels) to vectors (rows, positions, width).

    A position stands for `stride` steps, and is linear in those and in some before them.
    """

    def __init__(self, channel_count: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.span = EMBEDDED_STRIDES * stride
        self.projection = nn.Linear(self.span * channel_count, width)

    def forward(self, series: Tensor) -> Tensor:
        # The last position ends at the last step.
        padding = self.span - 1 - (series.shape[1] - 1) % self.stride
        padded = torch.cat([series[:, :1].expand(-1, padding, -1), series], 1)
        return self.projection(padded.unfold(1, self.span, self.stride).flatten(2))


class _SquaredRelu(torch.autograd.Function):
    """Its gradient is one product, where autograd's takes four passes over the widest tensor."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        rectified = inputs.relu()
        ctx.save_for_backward(rectified)
        return rectified * rectified

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient * ctx.saved_tensors[0]).mul_(2)


def _normalise(values: Tensor) -> Tensor:
    """On a CPU, `layer_norm` is one fused kernel, and `rms_norm` is five."""
    return F.layer_norm(values, values.shape[-1:])


def _compute_rotation(position_count: int, head_width: int) -> Tensor:
    """Return cosines and signed sines, (2, positions, head_width), which pair the two halves."""
    frequencies = ROTARY_BASE ** -torch.linspace(0, 1, head_width // 2)
    angles = torch.arange(position_count)[:, None] * frequencies
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)])
