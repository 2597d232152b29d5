"""A run's data, read once and split for each run that uses it."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from fwdfwd.data.dataset import Dataset, Split
from fwdfwd.data.readers.images import infer_array_image_shape
from fwdfwd.data.readers.sources import Source, check_options, locate_source, read, read_test
from fwdfwd.data.schema import IMAGE_SIZE, Schema
from fwdfwd.data.splits import Splits, split_dataset
from fwdfwd.errors import DataError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """`test` replaces the data set's own test split. The paths are None for data in memory."""

    dataset: Dataset
    test: Split | None
    data_path: str | None
    test_path: str | None

    @classmethod
    def read(cls, data: Source, test: Source, schema: Schema) -> Self:
        """Read `data`, and apply its schema to `test`."""
        check_options(schema, data, test)
        dataset = read(data, schema=schema)
        if not (dataset.schema.file_columns or dataset.schema.image_shape):
            if schema.image_size:
                raise DataError("--image-size is for image files.")
            if dataset.main.kind == "images" and (shape := infer_array_image_shape(dataset.main.x)):
                size = max(IMAGE_SIZE, *shape)  # The run then predicts image files too.
                dataset = replace(
                    dataset, schema=replace(dataset.schema, image_shape=shape, image_size=size)
                )
        if not dataset.schema.file_columns:  # A later table has its own ID column, and not "file".
            dataset = replace(dataset, schema=replace(dataset.schema, id=schema.id))
        for line in dataset.schema.format_summary():
            log.info("%s", line)
        test_split = None if test is None else read_test(test, schema=dataset.schema)
        return cls(dataset, test_split, locate_source(data), locate_source(test))

    def read_validation(self, validation: float | str) -> Split | float:
        """Return the rows that the setting `validation` names, or its fraction unchanged."""
        if not isinstance(validation, str):
            return validation
        try:
            return read_test(validation, schema=self.dataset.schema)
        except DataError as error:
            raise DataError(f"validation takes a share such as 0.1, or data. {error}") from None

    def split(self, validation: float | str) -> tuple[Splits, dict[str, str]]:
        """Return the splits for a `validation` setting, and the fingerprints that resume checks."""
        dataset = self.dataset
        rows = self.read_validation(validation)
        splits = split_dataset(dataset, self.test, rows)
        parts = {
            **splits.get_labelled_splits(),
            "data": dataset.main,
            "unlabelled": dataset.unlabelled,
        }
        fingerprints = {name: split.fingerprint for name, split in parts.items() if split}
        if isinstance(rows, Split) and rows.fingerprint == fingerprints.get("test"):
            raise DataError(f"validation = {validation!r} is the test split. Give other rows.")
        return splits, fingerprints
