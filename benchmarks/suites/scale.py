"""Time and peak memory of pipelines, deep networks and data on disk. Memory needs Linux."""

import os
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from measuring import (
    ProcessResult,
    parse_train_seconds,
    print_header,
    print_row,
    run_benchmark_module,
    run_python,
    run_train_command,
)

import fwdfwd
from fwdfwd.data.readers.sources import read

MNIST_COPY_COUNT = 12  # 2.3 GB in float32.
IN_MEMORY_SCRIPT = """
import fwdfwd
import numpy as np

data = (np.load("x.npy"), np.load("y.npy"))
run = fwdfwd.train(data, epochs=2, device="cpu", out="run", overwrite=True)
print(run.summary.model_dump_json())
"""


def benchmark_pipeline(arguments) -> None:
    print_header("An epoch of paper at 5×2000, with one thread per process", "One process")
    _save_test_rows(arguments.mnist)
    pipelined = _train_paper_epoch(arguments.mnist, depth=5, process_count=2)
    single = _train_paper_epoch(arguments.mnist, depth=5, process_count=1)
    print_row("Two processes", parse_train_seconds(pipelined), parse_train_seconds(single))


def benchmark_memory(arguments) -> None:
    """Compare the peak memory of two processes with one, and of local training with backprop."""
    print("\nPeak memory\n")
    _save_test_rows(arguments.mnist)
    import_only = run_python("-c", "import fwdfwd.api, time; time.sleep(0.2)")
    pipelined = _train_paper_epoch(arguments.mnist, depth=8, process_count=2)
    single = _train_paper_epoch(arguments.mnist, depth=8, process_count=1)
    for name, field in (("resident", "peak_resident_mb"), ("anonymous", "peak_anonymous_mb")):
        import_mb = getattr(import_only, field)
        pipelined_mb = getattr(pipelined, field) - import_mb
        single_mb = getattr(single, field) - import_mb
        print(
            f"paper at 8×2000, {name}, above the import's {import_mb:.0f} MB: "
            f"{pipelined_mb:.0f} MB in the larger of two processes, {single_mb:.0f} in one: "
            f"{pipelined_mb / single_mb:.2f}"
        )
    local_mb = float(run_benchmark_module("suites.conv_memory", "every-layer").stdout)
    backprop_mb = float(run_benchmark_module("suites.conv_memory", "backprop").stdout)
    print(
        f"conv at 16 layers: {local_mb:.0f} MB, and {backprop_mb:.0f} MB by backprop: "
        f"{local_mb / backprop_mb:.2f}"
    )


def _save_test_rows(mnist: str) -> None:
    test = read(mnist).test
    np.savez("test.npz", x=test.x[:500], y=test.y[:500])


def _train_paper_epoch(data: str, depth: int, process_count: int) -> ProcessResult:
    return run_train_command(
        data,
        "--recipe=paper",
        f"--set=widths={[2000] * depth}",
        f"--processes={process_count}",
        "--set=epochs=1",
        "--test=test.npz",
        OMP_NUM_THREADS="1",
    )


def benchmark_disk(arguments) -> None:
    """Compare training from uncached .npy and Parquet files with training from memory."""
    print_header("Two epochs of fast on noisy copies of MNIST, sorted by class", "In memory")
    _write_noisy_copies(arguments.mnist)
    for _ in range(2):
        _evict_page_cache("x.npy")
        on_disk = run_train_command("x.npy", "--set=epochs=2")
        in_memory = run_python("-c", IN_MEMORY_SCRIPT)
        _print_disk_row("A .npy", "x.npy", on_disk, parse_train_seconds(in_memory))

    labels = np.load("y.npy")
    pixels = np.load("x.npy", "r").reshape(len(labels), -1)
    frame = pd.DataFrame(pixels, copy=False).add_prefix("p").assign(digit=labels)
    duckdb.from_df(frame).write_parquet("x.parquet", row_group_size=30_000)
    Path("x.npy").unlink()
    _evict_page_cache("x.parquet")
    on_disk = run_train_command("x.parquet", "--set=epochs=2", "--target=digit")
    run = fwdfwd.train(
        frame.copy(), target="digit", epochs=2, device="cpu", out="run", overwrite=True
    )
    _print_disk_row("A Parquet file", "x.parquet", on_disk, run.summary.train_seconds)


def _write_noisy_copies(mnist: str) -> None:
    """Write x.npy and y.npy, with `MNIST_COPY_COUNT` copies of each row, sorted by class."""
    split = read(mnist).main
    generator = np.random.default_rng(0)
    order = np.tile(np.arange(len(split)), MNIST_COPY_COUNT)
    order = order[split.y[order].argsort(kind="stable")]
    images = np.lib.format.open_memmap("x.npy", "w+", np.float32, (len(order), 28, 28))
    for indices in np.array_split(np.arange(len(order)), 100):
        noise = 30 * generator.random((len(indices), 28, 28), np.float32)
        images[indices] = split.x[order[indices]] + noise
    images.flush()
    np.save("y.npy", split.y[order])


def _print_disk_row(name: str, path: str, on_disk: ProcessResult, in_memory_seconds: float) -> None:
    file_mb = Path(path).stat().st_size / 1e6
    peak_mb = on_disk.peak_anonymous_mb
    label = (
        f"{name} of {file_mb / 1e3:.1f} GB, {file_mb / peak_mb:.1f} times its {peak_mb:.0f} MB of "
        f"anonymous memory; the command takes {on_disk.seconds:.0f} s"
    )
    print_row(label, parse_train_seconds(on_disk), in_memory_seconds)


def _evict_page_cache(path: str) -> None:
    """Drop a file from the page cache, so that the next read comes from the disk."""
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
