"""The memory layout of an image within a row."""

from typing import Literal, NamedTuple, Self

from torch import Tensor

from fwdfwd.errors import SettingsError

ChannelAxis = Literal["auto", "first", "last"]

MAX_INFERRED_CHANNELS = 4


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int = 1
    channels_first: bool = False

    @classmethod
    def infer(cls, shape: tuple[int, ...], axis: ChannelAxis = "auto") -> Self:
        """Interpret a row's `shape`.

        With `axis` "auto", the channel axis is a short outer axis, or the one beside a square.
        """
        sizes = [size for size in shape if size > 1]
        if len(sizes) == 2:
            return cls(sizes[0], sizes[1])
        first, middle, last = sizes
        if axis == "auto" and min(first, last) <= MAX_INFERRED_CHANNELS:
            axis = "first" if first < last else "last"
        elif axis == "auto" and middle in (first, last):
            axis = "last" if middle == first else "first"
        if axis == "auto":
            raise SettingsError(
                f"Images of shape {shape} may have {first} channels or {last}. Set channel_axis to "
                "first or last."
            )
        return cls(middle, last, first, True) if axis == "first" else cls(first, middle, last)

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    def to_planes(self, rows: Tensor) -> Tensor:
        """View `rows`, flat or not, as (rows, channels, height, width)."""
        if self.channels_first:
            return rows.reshape(-1, self.channels, self.height, self.width)
        return rows.reshape(-1, self.height, self.width, self.channels).permute(0, 3, 1, 2)

    def flatten(self, planes: Tensor) -> Tensor:
        """Flatten (rows, channels, height, width) to (rows, size), in this layout."""
        return (planes if self.channels_first else planes.permute(0, 2, 3, 1)).flatten(1)
