"""Infers which axis of a block's output holds its channels or features."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from fwdfwd.nn.blocks import Block

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
SEQUENCE_POOLS = nn.AvgPool1d, nn.MaxPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d


def infer_channel_axis(
    modules: Sequence[nn.Module], outputs: Tensor, previous: "Block | None"
) -> int:
    """Return 1 for `outputs` like (rows, channels, length), and -1 for (rows, tokens, features).

    It is the axis whose size is the width of the last standard layer in a block's `modules`, or
    else that of the `previous` block.
    """
    if outputs.ndim < 3:
        return 1
    candidates = [layout for module in reversed(modules) if (layout := _get_layout(module))]
    # A convolution's output is often gated by linear layers, whose width may equal a side.
    if outputs.ndim > 3 and any(isinstance(module, CONVOLUTIONS) for module in modules):
        candidates = [(width, 1) for width, _ in candidates]
    default_axis = -1 if outputs.ndim == 3 else 1
    if previous and len(previous.output_shape) > 1:
        is_same_rank = len(previous.output_shape) + 1 == outputs.ndim
        default_axis = previous.channel_axis if is_same_rank else default_axis
        candidates.append((previous.summary_size, default_axis))
    elif any(isinstance(module, SEQUENCE_POOLS) for module in modules):
        default_axis = 1
    for width, usual_axis in candidates:
        for axis in usual_axis, -usual_axis:
            if outputs.shape[axis] == width:
                return axis
    return default_axis


def _get_layout(module: nn.Module) -> tuple[int, int] | None:
    """Return the number of output channels of a standard layer, and the axis that has them."""
    if isinstance(module, CONVOLUTIONS):
        return module.out_channels, 1
    if isinstance(module, BATCH_NORMS):
        return module.num_features, 1
    if isinstance(module, nn.GroupNorm):
        return module.num_channels, 1
    if isinstance(module, nn.Linear):
        return module.out_features, -1
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) and len(module.normalized_shape) == 1:
        return module.normalized_shape[0], -1
    if isinstance(module, nn.Embedding):
        return module.embedding_dim, -1
    if isinstance(module, nn.RNNBase):
        return (module.proj_size or module.hidden_size) * (1 + module.bidirectional), -1
    return None
