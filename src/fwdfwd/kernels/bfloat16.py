"""bfloat16 in compiled code. NumPy lacks the dtype, so an array holds its bits as uint16."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload


def decode_float(value: Any) -> Any:
    """In compiled code, convert an array element to a float. Only uint16 is changed."""
    raise NotImplementedError


def encode_float(value: Any, array: Any) -> Any:
    """In compiled code, convert a float to an element of `array`, rounding to nearest even."""
    raise NotImplementedError


# Numba requires that an overload and its implementations have the same annotations.
@overload(decode_float)
def _overload_decode_float(value):  # type: ignore[no-untyped-def]
    if value == types.uint16:
        return lambda value: np.uint32(np.uint32(value) << 16).view(np.float32)
    return lambda value: value


@overload(encode_float)
def _overload_encode_float(value, array):  # type: ignore[no-untyped-def]
    if array.dtype == types.uint16:

        def round_to_bfloat16(value, array):  # type: ignore[no-untyped-def]
            bits = np.float32(value).view(np.uint32)
            return np.uint16(np.uint32(bits + 0x7FFF + (np.uint32(bits >> 16) & 1)) >> 16)

        return round_to_bfloat16
    return lambda value, array: value
