"""The base class of the encoders of tables, texts and sparse matrices."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from fwdfwd.data.dataset import Split
from fwdfwd.kernels.sparse_rows import Rows


class Encoder(nn.Module):
    """Maps a split's `x` to rows of numbers. It works on the CPU, wherever the network is."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The fitted sizes, from which a stored encoder is rebuilt."""
        raise NotImplementedError

    @property
    def output_size(self) -> int:
        """The number of columns that `forward` returns."""
        raise NotImplementedError

    @property
    def prescaled_count(self) -> int:
        """The number of last outputs that need no scaling."""
        return 0

    def check_split(self, split: Split, name: str) -> None:
        """Raise a `DataError` that starts with `name` if `split` has another kind of input."""
        raise NotImplementedError

    def forward(self, x: Any) -> Rows:
        """Encode `x` as dense or sparse rows, of shape (rows, output_size)."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self  # The buffers keep their device and dtype when the model moves.
