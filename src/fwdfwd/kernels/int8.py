"""Products in 8-bit integers, with a scale for each left row and each right column."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fwdfwd.kernels.private_api import multiply_integers


class QuantisedMatrix(NamedTuple):
    """An approximation of a matrix as int8 `values` × `scales`."""

    values: Tensor
    scales: Tensor

    @classmethod
    def from_matrix(cls, matrix: Tensor, axis: int) -> Self:
        """Quantise `matrix`, with one scale for all values along `axis`."""
        peaks = torch.maximum(matrix.amax(axis, keepdim=True), -matrix.amin(axis, keepdim=True))
        scales = peaks.clamp_min_(1e-30).div_(127)
        return cls((matrix * scales.reciprocal()).round_().to(torch.int8), scales)


def multiply_int8(left: Tensor, right: QuantisedMatrix) -> Tensor:
    """Approximate `left` @ `right`, in the dtype of `left`."""
    rows = QuantisedMatrix.from_matrix(left, 1)
    product = multiply_integers(rows.values, right.values).to(left.dtype)
    return product.mul_(rows.scales).mul_(right.scales)
