"""Early exit: a row stops at the first layer where its top score has a large enough margin."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fwdfwd.kernels.sparse_rows import Rows
from fwdfwd.model.calibration import Exit
from fwdfwd.nn.networks import Network

TOLERANCE = 0.001  # The fraction of predictions that may change, which bounds the rise in error.
MIN_EXIT_ROWS = 100


def average_layer_scores(network: Network, layer_scores: Sequence[Tensor]) -> Tensor:
    """Average the voters among the first layers, or return the last scores if none of them votes.

    Args:
        network: Determines the voters.
        layer_scores: The scores (rows, classes) of each of its first layers.
    """
    indices = [index for index in network.get_voting_layers() if index < len(layer_scores)]
    votes = [layer_scores[index] for index in indices or [-1]]
    return sum(votes[1:], votes[0]) / len(votes)


def compute_top_margin(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the argmax of `scores` (rows, classes), and its margin over the second highest."""
    top_scores, class_indices = scores.max(1, keepdim=True)
    other_scores = scores.scatter(1, class_indices, -torch.inf)
    return class_indices[:, 0], top_scores[:, 0] - other_scores.amax(1)


def fit_margins(network: Network, layer_scores: Tensor) -> list[float]:
    """Return the least margins at which each exit agrees with the whole network.

    No label is used. If k of n rows above a margin disagree, the expected rate is (k + 1)/(n + 1).

    Args:
        network: Determines the voters.
        layer_scores: Of held-out rows, with shape (layers, rows, classes).
    """
    exit_count = max(network.get_voting_layers())
    final_indices = average_layer_scores(network, list(layer_scores)).argmax(1)
    allowed_count = max(0, int(TOLERANCE * (layer_scores.shape[1] + 1) / max(1, exit_count)) - 1)
    exit_margins = []
    for depth in range(1, exit_count + 1):
        scores = average_layer_scores(network, list(layer_scores[:depth]))
        indices, margins = compute_top_margin(scores)
        # A few rows may show no disagreement, so the result is at least their least margin.
        padding = margins.min().expand(allowed_count + 1)
        candidates = torch.cat([margins[indices != final_indices], padding])
        exit_margins.append(float(candidates.topk(allowed_count + 1).values[-1]))
    return exit_margins


def compute_early_exit_logits(
    network: Network, inputs: Rows, exits: Sequence[Exit], final_scale: float
) -> Tensor:
    """Return each row's logits (rows, classes), from the layer at which it exits."""
    layer_scores: list[Tensor] = []
    for index, (margin, scale) in enumerate([*exits, Exit(-torch.inf, final_scale)]):
        new_scores, state = network.score_layer(index, inputs)
        layer_scores.append(new_scores)
        scores = average_layer_scores(network, layer_scores)
        if index == 0:
            logits = scale * scores
            row_indices = torch.arange(len(scores), device=scores.device)
        else:
            logits[row_indices] = scale * scores
        if index == len(exits):
            break
        remaining = (compute_top_margin(scores)[1] <= margin).nonzero()[:, 0]
        if not len(remaining):
            break
        inputs = network.compute_next_inputs(index, state[remaining])
        row_indices = row_indices[remaining]
        layer_scores = [earlier_scores[remaining] for earlier_scores in layer_scores]
    return logits
