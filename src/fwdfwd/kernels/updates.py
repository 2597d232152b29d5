"""Optimizer steps for bfloat16 training on a CPU, each in one pass over memory.

PyTorch's steps would need the gradient cast to float32 before, and the weight cast back after.
"""

import numpy as np
from torch import Tensor

from fwdfwd.kernels.bfloat16 import decode_float, encode_float
from fwdfwd.kernels.jit import Array, compile_kernel


def apply_adam_step(
    weight: Tensor,
    gradient: Tensor,
    moments: list[Tensor],
    cast_weight: Tensor,
    step_count: float,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
) -> None:
    """Take an AdamW step in place. All tensors are matrices of one shape.

    Args:
        weight: The float32 parameter.
        gradient: In float32 or bfloat16.
        moments: The first and the second moment.
        cast_weight: An output: the updated `weight` in bfloat16.
        step_count: The number of steps, including this one.
        lr: The learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        weight_decay: The decoupled weight decay.
        eps: Added to the denominator.
    """
    correction = (1 - beta2**step_count) ** 0.5
    step_size = lr * correction / (1 - beta1**step_count)
    decay_factor = 1 - lr * weight_decay
    scalars = [1 - beta1, 1 - beta2, step_size, decay_factor, eps * correction]
    coefficients = np.array(scalars, np.float32)
    _update_with_adam(len(weight), weight, gradient, *moments, cast_weight, coefficients)


def apply_sgd_step(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    cast_weight: Tensor,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> None:
    """Take an SGD step in place. All tensors are matrices of one shape.

    Args:
        weight: The float32 parameter.
        gradient: In float32 or bfloat16.
        mean: The momentum buffer.
        cast_weight: An output: the updated `weight` in bfloat16.
        lr: The learning rate.
        momentum: The momentum, and also the dampening.
        weight_decay: The L2 penalty.
    """
    coefficients = np.array([lr, 1 - momentum, weight_decay], np.float32)
    _update_with_sgd(len(weight), weight, gradient, mean, cast_weight, coefficients)


@compile_kernel
def _update_with_adam(
    weight: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    cast_weight: Array,
    coefficients: Array,
    row_start: int,
    row_stop: int,
) -> None:
    mean_rate, square_rate, step_size, decay_factor, eps = coefficients
    for i in range(row_start, row_stop):
        for j in range(weight.shape[1]):
            value = decode_float(gradient[i, j])
            new_mean = mean[i, j] + mean_rate * (value - mean[i, j])
            new_square = square[i, j] + square_rate * (value * value - square[i, j])
            decayed_weight = decay_factor * weight[i, j]
            new_weight = decayed_weight - step_size * new_mean / (np.sqrt(new_square) + eps)
            mean[i, j] = new_mean
            square[i, j] = new_square
            weight[i, j] = new_weight
            cast_weight[i, j] = encode_float(new_weight, cast_weight)


@compile_kernel
def _update_with_sgd(
    weight: Array,
    gradient: Array,
    mean: Array,
    cast_weight: Array,
    coefficients: Array,
    row_start: int,
    row_stop: int,
) -> None:
    learning_rate, mean_rate, weight_decay = coefficients
    for i in range(row_start, row_stop):
        for j in range(weight.shape[1]):
            value = decode_float(gradient[i, j]) + weight_decay * weight[i, j]
            new_mean = mean[i, j] + mean_rate * (value - mean[i, j])
            new_weight = weight[i, j] - learning_rate * new_mean
            mean[i, j] = new_mean
            weight[i, j] = new_weight
            cast_weight[i, j] = encode_float(new_weight, cast_weight)
