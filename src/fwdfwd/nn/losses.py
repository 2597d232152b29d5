"""Two-pass losses: the goodness of positives and of negatives, each (rows,), to a number."""

import torch.nn.functional as F
from torch import Tensor


def threshold_loss(
    positive: Tensor, negative: Tensor, threshold: float = 0.5, sharpness: float = 50.0
) -> Tensor:
    """The mean of softplus(−s(g⁺ − k)) + softplus(s(g⁻ − k))."""
    positive_margin = sharpness * (positive - threshold)
    negative_margin = sharpness * (threshold - negative)
    return F.softplus(-positive_margin).mean() + F.softplus(-negative_margin).mean()


def pairwise_loss(positive: Tensor, negative: Tensor, sharpness: float = 16.0) -> Tensor:
    """The mean of softplus(−s(g⁺ − g⁻)), where both come from the same input."""
    return F.softplus(sharpness * (negative - positive)).mean()


def soft_pairwise_loss(positive: Tensor, negative: Tensor, sharpness: float = 16.0) -> Tensor:
    """The pairwise loss with a target of 0.99, which bounds the margin."""
    margin = sharpness * (positive - negative)
    return (F.softplus(-margin) + 0.01 * margin).mean()
