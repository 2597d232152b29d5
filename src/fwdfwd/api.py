"""`train`, `resume` and `load`. The commands are thin wrappers around these."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

from fwdfwd import recipes
from fwdfwd.config.validation import (
    check_recipe,
    requires_corpus,
    requires_labels,
    resolve_settings,
)
from fwdfwd.core.device import select_device
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.readers.sources import Source, get_loader_batch_size, is_plain_text
from fwdfwd.data.schema import Names, Schema
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.nn.components import Components, register_all
from fwdfwd.runs import launch
from fwdfwd.runs.custom_components import Blocks
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.recording import OnEpoch
from fwdfwd.runs.records import Manifest
from fwdfwd.runs.run import Run
from fwdfwd.runs.tensorboard import require_tensorboard
from fwdfwd.training.cross_validation import check_fold_count
from fwdfwd.training.default_recipe import refine_default_recipe
from fwdfwd.training.strategy import SINGLE_PROCESS, TrainingStrategy
from fwdfwd.training.trainer import OnStep

Processes = int | Literal["torchrun"]


def train(
    data: Source = "digits",
    *,
    test: Source = None,
    target: Names | None = None,
    task: str | None = None,
    sample_weight: str | None = None,
    folds: int | None = None,
    column: Names = (),
    ignore: Names = (),
    id: str | None = None,
    group: str | None = None,
    time: str | None = None,
    types: Mapping[str, str] | None = None,
    image_size: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    blocks: Blocks | None = None,
    recipe: recipes.Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    processes: Processes = 1,
    out: StrPath | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    **overrides: Any,
) -> Run:
    """Train a network, and save it in a run directory. It prints nothing.

    Args:
        data: A data set's name, a path, a data frame, a PyTorch `Dataset` or `DataLoader`, or
            a pair (x, y). x is an array or sparse matrix of shape (rows, ...), a data frame or a
            list of texts. y has shape (rows,), or (rows, targets) for several numbers. A language
            model takes a text file, a directory or archive of them, or a list of strings.
        test: Test data, in the same forms. The default is the test split of `data`, or rows held
            out from it.
        target: A table's label column, or several columns of numbers.
        task: "classification" or "regression". The default is inferred from the target.
        sample_weight: A table's column with the weight of each row in training.
        folds: The number of folds of a cross-validation, whose results go into the summary.
        column: A table's text columns, to use without its other columns.
        ignore: Columns to exclude.
        id: The column to copy into predictions.
        group: A column whose rows with equal values stay in one split.
        time: A column whose latest rows are held out.
        types: Maps columns to "number", "date", "category", "text" or "image".
        image_size: The maximum side, in pixels, that image files are shrunk to.
        encoding: A text file's encoding. This and the next four are inferred by default.
        delimiter: The character between a text file's fields.
        header: Whether a table's first row has the column names.
        decimal: The decimal separator.
        date_format: The format of dates, such as "%d/%m/%Y".
        blocks: PyTorch modules to train, each by a local loss: a list, an `nn.Sequential`, or a
            function that returns one and may take `input_shape`. Each maps one tensor of shape
            (rows, ...) to another. Training starts from a copy of their weights.
        recipe: A built-in recipe's name, or a TOML file. The default is "fast"; or "tables" for
            a table; or "blocks" if `blocks` is given; or "lm" for one file of running text.
        settings: Overrides of the recipe, as a mapping.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        processes: The number of processes to divide the layers among, or "torchrun" for those
            that it started.
        out: The run directory. The default is a new one under ./runs.
        overwrite: Whether to replace a run in `out`, once this one has finished.
        tensorboard: Whether to write TensorBoard events to the run directory.
        on_step: Called after each step, with its `Progress`.
        on_epoch: Called after each epoch, with its `Epoch`.
        **overrides: Overrides of the recipe, as in `train((x, y), epochs=3, seed=1)`.

    Returns:
        The finished run.
    """
    with _open_strategy(processes) as strategy:
        overrides = {**(settings or {}), **overrides}
        if blocks is not None:
            overrides["blocks"] = blocks
        check_fold_count(folds)
        is_default_recipe = recipe is None
        if recipe is None:
            is_corpus = is_plain_text(
                data, target=target, column=column, delimiter=delimiter, header=header
            )
            recipe = recipes.get_default_recipe(overrides, is_corpus)
        recipe_values = recipes.load_recipe(recipe)
        torch_device = select_device(str(device))
        check_recipe(recipe_values)
        if out is not None:
            RunDirectory(out).check_available(overwrite)
        if not isinstance(tensorboard, bool):
            raise SettingsError(
                f"tensorboard is True or False, got {tensorboard!r}. The events are written to "
                "the run directory."
            )
        if tensorboard:
            require_tensorboard()
        schema = Schema(
            needs_labels=requires_labels(recipe_values, overrides),
            is_corpus=requires_corpus(recipe_values),
        ).with_options(
            target=target,
            task=task,
            sample_weight=sample_weight,
            column=column,
            ignore=ignore,
            id=id,
            group=group,
            time=time,
            types=types,
            image_size=image_size,
            encoding=encoding,
            delimiter=delimiter,
            header=header,
            decimal=decimal,
            date_format=date_format,
        )
        # A loader's default batch size of 1 is more likely an omission than a choice.
        if (loader_batch_size := get_loader_batch_size(data) or 1) > 1:
            overrides.setdefault("batch_size", loader_batch_size)
        inputs = Inputs.read(data, test, schema)
        rows = inputs.dataset.main
        if is_default_recipe:
            recipe = refine_default_recipe(str(recipe), rows, [overrides])
            recipe_values = recipes.load_recipe(recipe)
        return launch.start_run(
            inputs,
            resolve_settings(recipe_values[rows.recipe_section], overrides),
            Path(recipe).stem,
            torch_device,
            out,
            overwrite,
            tensorboard=tensorboard,
            on_step=on_step,
            on_epoch=on_epoch,
            strategy=strategy,
            fold_count=folds,
        )


def resume(
    run: StrPath,
    *,
    data: Source = None,
    test: Source = None,
    blocks: Blocks | None = None,
    device: str | torch.device | None = None,
    processes: Processes = 1,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
) -> Run:
    """Finish an interrupted run, with the weights that an uninterrupted one would have.

    After an interrupted overwrite, this finishes the new run, which then replaces the old one.

    Args:
        run: The run directory.
        data: The training data, if it has moved or was in memory. It must have the same values,
            even if the run has finished.
        test: The test data, likewise.
        blocks: The run's custom blocks, with the same structure and code, and any weights.
        device: The default is the device that the run started on.
        processes: As in `train`. It may differ from the number that the run started with.
        on_step: Called after each step, with its `Progress`.
        on_epoch: Called after each epoch, with its `Epoch`.

    Returns:
        The finished run.
    """

    def read_inputs(manifest: Manifest) -> Inputs:
        if data is None and manifest.data is None:
            raise DataError(
                "This run trained on arrays or other data in memory. Pass it again, with any test "
                "data: fwdfwd.resume(run, data=(x, y), test=...)."
            )
        return Inputs.read(
            manifest.data if data is None else data,
            manifest.test if test is None else test,
            manifest.input_schema,
        )

    with _open_strategy(processes) as strategy:
        return launch.resume_run(
            RunDirectory(run),
            read_inputs,
            str(device) if device else None,
            on_step=on_step,
            on_epoch=on_epoch,
            strategy=strategy,
            verify_data=data is not None or test is not None,
            blocks=blocks,
        )


def load(
    run: StrPath,
    *,
    device: str | torch.device = "auto",
    int8: bool = False,
    parts: Components = (),
    blocks: Blocks | None = None,
) -> Run:
    """Load a run, to predict with it or read its metrics. It never imports or unpickles code.

    Args:
        run: The run directory.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        int8: Whether to predict on the CPU with 8-bit products, which are faster and less exact.
        parts: The custom components that the run was trained with, if they are not registered:
            a sequence, or a mapping from their names.
        blocks: The run's custom blocks, with the same structure and code, and any weights. The
            checkpoint's weights are loaded into a copy.

    Returns:
        The run, as of its last checkpoint.
    """
    register_all(parts)
    device_name = "cpu" if int8 and device == "auto" else str(device)
    loaded_run = launch.load_run(RunDirectory(run), device_name, blocks)
    if int8:
        loaded_run.model.quantise()
    return loaded_run


def _open_strategy(processes: Processes) -> AbstractContextManager[TrainingStrategy]:
    if processes != "torchrun" and not (type(processes) is int and processes > 0):
        raise SettingsError(f"processes must be 1 or more, not {processes!r}.")
    if processes == 1:
        return nullcontext(SINGLE_PROCESS)
    from fwdfwd.distributed.pipeline import open_pipeline  # It is slow to import.

    return open_pipeline(processes)
