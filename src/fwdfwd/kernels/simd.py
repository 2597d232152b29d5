"""The sparse product's inner loops, in LLVM vector types, for which Numba has no syntax.

An argument that is described as a pointer takes the `ctypes` attribute of a contiguous array.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

TILE_SIZE = 64  # Values in a vector: eight AVX2 registers of float32.
BOOL = ir.IntType(1)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()


@intrinsic  # type: ignore[untyped-decorator]
def count_trailing_zeros(typing_context: Any, value: Any) -> Any:
    """Return the index of the lowest set bit in the integer `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], BOOL(0))

    return value(value), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def compute_non_zero_mask(typing_context: Any, source: Any, offset: Any, count: Any) -> Any:
    """Return an int64 whose bit i is set if `source[offset + i]` has any bit set.

    `source` is a pointer. Bits from `count` on are zero.
    """
    item_type = ir.IntType(source.dtype.bitwidth)
    vector_type = ir.VectorType(item_type, TILE_SIZE)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, offset, count = arguments
        mask = _allocate_variable(builder, INT64(0))
        is_full_tile = builder.icmp_signed(">=", count, INT64(TILE_SIZE))
        with builder.if_else(is_full_tile) as (full_tile, partial_tile):
            with full_tile:
                items = builder.load(_get_pointer(builder, source, offset, vector_type), align=1)
                is_non_zero = builder.icmp_signed("!=", items, vector_type(None))
                builder.store(builder.bitcast(is_non_zero, INT64), mask)
            with partial_tile, _generate_loop(builder, INT64(0), count) as index:
                pointer = _get_pointer(builder, source, builder.add(offset, index), item_type)
                is_non_zero = builder.icmp_signed("!=", builder.load(pointer), item_type(0))
                bit = builder.shl(builder.zext(is_non_zero, INT64), index)
                builder.store(builder.or_(builder.load(mask), bit), mask)
        return builder.load(mask)

    return types.int64(types.CPointer(source.dtype), offset, count), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def copy_items(
    typing_context: Any,
    source: Any,
    source_offset: Any,
    target: Any,
    target_offset: Any,
    count: Any,
) -> Any:
    """Copy `count` items between two pointers. A Numba loop this short would be mostly overhead."""
    item_size = source.dtype.bitwidth // 8
    pointer_type = types.CPointer(source.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, source_offset, target, target_offset, count = arguments
        source = builder.bitcast(builder.gep(source, [source_offset]), BYTE_POINTER)
        target = builder.bitcast(builder.gep(target, [target_offset]), BYTE_POINTER)
        memcpy = builder.module.declare_intrinsic(
            "llvm.memcpy", [BYTE_POINTER, BYTE_POINTER, INT64]
        )
        # LLVM inlines the copy of a full tile, because its size is a constant.
        with builder.if_else(builder.icmp_signed("==", count, INT64(TILE_SIZE))) as branches:
            for branch, item_count in zip(branches, (INT64(TILE_SIZE), count), strict=True):
                with branch:
                    byte_count = builder.mul(item_count, INT64(item_size))
                    builder.call(memcpy, [target, source, byte_count, BOOL(0)])

    signature = types.void(pointer_type, source_offset, pointer_type, target_offset, count)
    return signature, generate_code


@intrinsic  # type: ignore[untyped-decorator]
def accumulate_rows(
    typing_context: Any,
    sums: Any,
    sums_offset: Any,
    is_first_panel: Any,
    panel: Any,
    offsets: Any,
    values: Any,
    start: Any,
    stop: Any,
) -> Any:
    """Add Σ values[i] · panel[offsets[i]:][:TILE_SIZE] to sums[sums_offset:][:TILE_SIZE].

    The sum is for i from `start` to `stop`, and starts at zero if `is_first_panel`. `sums`,
    `panel`, `offsets` and `values` are pointers.

    Each 32-bit word of a bfloat16 panel holds the upper halves of the floats of an even and an odd
    column, so even and odd columns have separate accumulators.
    """
    items_per_word = 2 if panel.dtype == types.uint16 else 1
    lane_count = TILE_SIZE // items_per_word
    tile_type = ir.VectorType(ir.FloatType(), TILE_SIZE)
    floats_type = ir.VectorType(ir.FloatType(), lane_count)
    words_type = ir.VectorType(INT32, lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums, sums_offset, is_first_panel, panel, offsets, values, start, stop = arguments
        tile_pointer = _get_pointer(builder, sums, sums_offset, tile_type)
        tile = builder.select(is_first_panel, tile_type(None), builder.load(tile_pointer, align=4))
        accumulators = []
        for parity in range(items_per_word):
            columns = _shuffle(builder, tile, tile, range(parity, TILE_SIZE, items_per_word))
            accumulators.append(_allocate_variable(builder, columns))
        with _generate_loop(builder, start, stop) as index:
            value = builder.load(builder.gep(values, [index]))
            offset = builder.load(builder.gep(offsets, [index]))
            factors = builder.insert_element(floats_type(None), value, INT32(0))
            factors = _shuffle(builder, factors, factors, [0] * lane_count)
            words = builder.load(_get_pointer(builder, panel, offset, words_type), align=4)
            operands = [words]
            if items_per_word == 2:
                even_columns = builder.shl(words, words_type(16))
                odd_columns = builder.and_(words, words_type(-1 << 16))
                operands = [even_columns, odd_columns]
            for accumulator, operand in zip(accumulators, operands, strict=True):
                floats = builder.bitcast(operand, floats_type)
                term = builder.fmul(factors, floats, flags=["contract"])
                total = builder.fadd(builder.load(accumulator), term, flags=["contract"])
                builder.store(total, accumulator)
        order = [j // items_per_word + j % items_per_word * lane_count for j in range(TILE_SIZE)]
        totals = [builder.load(accumulator) for accumulator in accumulators]
        builder.store(_shuffle(builder, totals[0], totals[-1], order), tile_pointer, align=4)

    pointer_types = [types.CPointer(array.dtype) for array in (panel, offsets, values)]
    sums_type = types.CPointer(sums.dtype)
    signature = types.void(sums_type, sums_offset, is_first_panel, *pointer_types, start, stop)
    return signature, generate_code


def _get_pointer(builder: Any, base: Any, offset: Any, pointee_type: Any) -> Any:
    return builder.bitcast(builder.gep(base, [offset]), pointee_type.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """Select `indices` from the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(list(indices)))


def _allocate_variable(builder: Any, initial_value: Any) -> Any:
    """Return a pointer to a local variable. LLVM keeps those of the entry block in registers."""
    with builder.goto_entry_block():
        pointer = builder.alloca(initial_value.type)
    builder.store(initial_value, pointer)
    return pointer


@contextmanager
def _generate_loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """Generate `for index in range(start, stop)` around the block's code, and yield the index."""
    counter = _allocate_variable(builder, start)
    condition_block = builder.append_basic_block("loop.condition")
    builder.branch(condition_block)
    builder.position_at_end(condition_block)
    index = builder.load(counter)
    with builder.if_then(builder.icmp_signed("<", index, stop)):
        yield index
        builder.store(builder.add(index, index.type(1), flags=["nsw"]), counter)
        builder.branch(condition_block)
