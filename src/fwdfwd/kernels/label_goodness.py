"""The every-layer method's goodness and gradient for ReLU, with no (rows, classes, width) tensor.

With h_c = relu(z + u_c), g_c = mean(h_c²), and e = softmax(s·g) − target, the mean cross-entropy
has ∂/∂z = Σ_c w_c·h_c and ∂/∂u_c = Σ_rows w_c·h_c, where w = 2s·e / (rows·width). Here z is the
pre-activations, u the label biases, and s the sharpness.
"""

import numpy as np
import torch
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_function, compile_kernel

# The number of row chunks is fixed, so that the thread count cannot change how sums round.
CHUNK_COUNT = 8


def compute_label_goodness(preactivations: Tensor, label_bias: Tensor) -> Tensor:
    """Compute each label's goodness.

    Args:
        preactivations: Shape (rows, width).
        label_bias: Shape (classes, width).

    Returns:
        Shape (rows, classes).
    """
    preactivations = preactivations.contiguous()
    goodness = label_bias.new_empty(len(preactivations), len(label_bias))
    # Empty arguments disable the gradients, so that one compiled kernel serves both uses.
    unused = goodness[:0], goodness.new_empty(0), goodness.new_empty(0, 0, 0), preactivations[:0]
    _score_and_differentiate(CHUNK_COUNT, preactivations, label_bias, 0.0, 1, goodness, *unused)
    return goodness


def compute_label_gradients(
    preactivations: Tensor,
    label_bias: Tensor,
    targets: Tensor,
    sharpness: float,
    batch_size: int,
    activations: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute some rows' losses, and their terms in the gradients of a batch's mean loss.

    Args:
        preactivations: Shape (rows, width). It is overwritten with its gradient.
        label_bias: Shape (classes, width).
        targets: Probabilities, (rows, classes).
        sharpness: The factor from goodness to logits.
        batch_size: The number of rows in the whole batch.
        activations: Shape (rows, width). It is filled with relu(`preactivations` + the mean bias).

    Returns:
        The losses (rows,), and the gradients for `preactivations` and for `label_bias`.
    """
    losses = targets.new_empty(len(preactivations))
    bias_gradients = targets.new_empty(CHUNK_COUNT, *label_bias.shape)
    _score_and_differentiate(
        CHUNK_COUNT,
        preactivations,
        label_bias,
        float(sharpness),
        batch_size,
        torch.empty_like(targets),
        targets,
        losses,
        bias_gradients,
        preactivations[:0] if activations is None else activations,
    )
    return losses, preactivations, bias_gradients.sum(0)


def compute_row_gradients(
    preactivations: Tensor, label_bias: Tensor, targets: Tensor, sharpness: float
) -> tuple[Tensor, Tensor]:
    """Like `compute_label_gradients` for a whole batch, without the gradient for `label_bias`."""
    losses = targets.new_empty(len(preactivations))
    _score_and_differentiate(
        CHUNK_COUNT,
        preactivations,
        label_bias,
        float(sharpness),
        len(preactivations),
        torch.empty_like(targets),
        targets,
        losses,
        targets.new_empty(0, 0, 0),
        preactivations[:0],
    )
    return losses, preactivations


def apply_perturbation(
    inputs: Tensor, direction: Tensor, losses: Tensor, strength: float, max_doubt: float
) -> Tensor:
    """Fuse the last operations of `EveryLayer.perturb_inputs`.

    Args:
        inputs: Shape (rows, features).
        direction: The gradient for `inputs`. It is overwritten with the result.
        losses: Shape (rows,).
        strength: The setting `adversarial`.
        max_doubt: The setting `adversarial_doubt`.

    Returns:
        The perturbed inputs.
    """
    _perturb_rows(1, inputs.contiguous(), direction, losses, float(strength), float(max_doubt))
    return direction


@compile_kernel
def _perturb_rows(
    inputs: Array,
    direction: Array,
    losses: Array,
    strength: float,
    max_doubt: float,
    task_start: int,
    task_stop: int,
) -> None:
    """There is a single task, which covers every row."""
    row_count, width = inputs.shape
    float_type = losses.dtype.type
    uncertain_count = 0
    for loss in losses:
        uncertain_count += loss > np.log(2)
    batch_factor = 1 - uncertain_count / row_count / max_doubt
    for row in range(task_start * row_count, task_stop * row_count):
        total = float_type(0)
        for j in range(width):
            total += decode_float(direction[row, j]) * decode_float(direction[row, j])
        step_size = strength * max(0.0, batch_factor) * np.exp(-2 * min(losses[row], 25))
        factor = float_type(step_size * np.sqrt(width / max(total, 1e-24)))
        for j in range(width):
            value = decode_float(inputs[row, j]) + factor * decode_float(direction[row, j])
            direction[row, j] = encode_float(value, direction)


@compile_kernel
def _score_and_differentiate(
    preactivations: Array,
    bias: Array,
    sharpness: float,
    batch_size: int,
    scores: Array,
    targets: Array,
    losses: Array,
    bias_gradients: Array,
    activations: Array,
    chunk_start: int,
    chunk_stop: int,
) -> None:
    """An empty `targets`, `bias_gradients` or `activations` skips the work that needs it."""
    row_count, width = preactivations.shape
    class_count = len(bias)
    zero = bias.dtype.type(0)
    row_values = np.empty_like(bias[0])
    row_gradient = np.empty_like(bias[0])
    mean_bias = np.zeros_like(bias[0])
    for label in range(class_count if len(activations) and chunk_stop > chunk_start else 0):
        for j in range(width):
            mean_bias[j] += bias[label, j] / bias.dtype.type(class_count)

    for chunk in range(chunk_start, chunk_stop):
        for label in range(bias_gradients.shape[1]):
            for j in range(width):
                bias_gradients[chunk, label, j] = zero
        for row in range(chunk * row_count // CHUNK_COUNT, (chunk + 1) * row_count // CHUNK_COUNT):
            for j in range(width):
                row_values[j] = decode_float(preactivations[row, j])
                row_gradient[j] = zero
            for label in range(class_count):
                total = zero
                for j in range(width):
                    value = row_values[j] + bias[label, j]
                    value = zero if value < zero else value
                    total += value * value
                scores[row, label] = total / width
            for j in range(width if len(activations) else 0):
                value = row_values[j] + mean_bias[j]
                activations[row, j] = encode_float(zero if value < zero else value, activations)
            if not len(targets):
                continue

            losses[row] = _differentiate_cross_entropy(scores, targets, row, sharpness)
            for label in range(class_count):
                factor = bias.dtype.type(scores[row, label] * 2 * sharpness / (batch_size * width))
                for j in range(width):
                    value = row_values[j] + bias[label, j]
                    value = factor * (zero if value < zero else value)
                    row_gradient[j] += value
                    if len(bias_gradients):
                        bias_gradients[chunk, label, j] += value
            for j in range(width):
                preactivations[row, j] = encode_float(row_gradient[j], preactivations)


@compile_function
def _differentiate_cross_entropy(
    scores: Array, targets: Array, row: int, sharpness: float
) -> float:
    """Replace a row's goodness with softmax(s·g) − target, and return its cross-entropy."""
    max_score = 0.0
    partition = 0.0
    loss = 0.0
    for label in range(scores.shape[1]):
        max_score = max_score if max_score > scores[row, label] else scores[row, label]
    for label in range(scores.shape[1]):
        logit = sharpness * (scores[row, label] - max_score)
        loss -= targets[row, label] * logit
        scores[row, label] = 0.0 if logit < -50 else np.exp(logit)  # Denormals are slow.
        partition += scores[row, label]
    for label in range(scores.shape[1]):
        scores[row, label] = scores[row, label] / partition - targets[row, label]
    return loss + np.log(partition)
