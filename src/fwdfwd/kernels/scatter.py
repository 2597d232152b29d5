"""The update of a sparse layer on a CPU."""

from fwdfwd.kernels.jit import Array, compile_function


@compile_function
def add_outer_product(
    weight: Array, columns: Array, values: Array, offsets: Array, output_gradient: Array
) -> None:
    """Add inputsᵀ @ `output_gradient` to `weight`, for inputs in CSR format.

    Args:
        weight: Shape (input_size, width).
        columns: The column of each non-zero input.
        values: The value of each non-zero input.
        offsets: Each row's start in `columns` and `values`, with shape (rows + 1,).
        output_gradient: Shape (rows, width).
    """
    for row in range(len(output_gradient)):
        row_gradient = output_gradient[row]
        for index in range(offsets[row], offsets[row + 1]):
            weight_row = weight[columns[index]]
            value = values[index]
            for j in range(len(row_gradient)):
                weight_row[j] += value * row_gradient[j]
