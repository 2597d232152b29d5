"""The time to read tables and images, against pandas and Pillow with the format given."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import compare_jobs, print_header, run_benchmark_module
from PIL import Image

from fwdfwd.data.readers.sources import read
from fwdfwd.data.schema import Schema

TARGET_COLUMN = "kind"
ROW_COUNTS = (1000, 30_000, 300_000)
IMAGE_COUNTS_AND_SIZES = ((300, 32), (5000, 32), (100, 1600))


def benchmark_loading(arguments) -> None:
    print_header("Loading", "pandas or Pillow")
    generator = np.random.default_rng(0)
    for row_count in ROW_COUNTS:
        _benchmark_tables(row_count, generator)
    for image_count, image_size in IMAGE_COUNTS_AND_SIZES:
        _benchmark_images(image_count, image_size, generator)
    warmup_path, *paths = (f"{row_count}.csv" for row_count in ROW_COUNTS)
    for path in paths:
        result = run_benchmark_module("suites.read_memory", path, warmup_path, TARGET_COLUMN)
        peak_mb, seconds = map(float, result.stdout.split())
        ratio = peak_mb / (Path(path).stat().st_size / 1e6)
        print(f"\n{path}: {seconds:.3f} s, and {peak_mb:.0f} MB, which is {ratio:.1f}× the file")


def _benchmark_tables(row_count: int, generator: np.random.Generator) -> None:
    frame = pd.DataFrame(generator.normal(size=(row_count, 20)).round(4)).add_prefix("c")
    frame["town"] = generator.choice(list("abcdefg"), row_count)
    frame[TARGET_COLUMN] = generator.choice(list("yn"), row_count)
    frame.to_csv(f"{row_count}.csv", index=False)
    frame.to_csv("semicolons.csv", index=False, sep=";", decimal=",", lineterminator="\r\n")
    frame.to_parquet("table.parquet")
    for format_name, path, read_with_pandas in (
        ("CSV", f"{row_count}.csv", pd.read_csv),
        ("CSV with decimal commas", "semicolons.csv", partial(pd.read_csv, sep=";", decimal=",")),
        ("Parquet", "table.parquet", pd.read_parquet),
    ):
        compare_jobs(
            f"{format_name}, {row_count:,} rows of 22",
            partial(read, path, schema=Schema(target=TARGET_COLUMN)),
            partial(read_with_pandas, path),
            time_budget=4,
        )


def _benchmark_images(image_count: int, image_size: int, generator: np.random.Generator) -> None:
    directory = Path(str(image_count))
    for index in range(image_count):
        class_directory = directory / str(index % 3)
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(generator.integers(256, size=(16, 16, 3), dtype=np.uint8))
        image.resize((image_size, image_size)).save(class_directory / f"{index}.jpg")
    compare_jobs(
        f"{image_count:,} JPEG files of {image_size}×{image_size}",
        partial(read, str(directory)),
        partial(_read_with_pillow, directory, min(image_size, 64)),
        time_budget=4,
    )


def _read_with_pillow(directory: Path, image_size: int) -> np.ndarray:
    paths = sorted(directory.glob("*/*.jpg"))
    shape = (image_size, image_size)
    return np.stack([Image.open(path).convert("RGB").resize(shape) for path in paths])
