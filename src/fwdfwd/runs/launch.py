"""Starts, resumes, loads and saves runs. The data is already in memory."""

import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import fwdfwd
from fwdfwd.core.device import select_device, select_precision
from fwdfwd.core.outputs import StrPath
from fwdfwd.data.corpus import sample_corpus
from fwdfwd.data.dataset import Array
from fwdfwd.data.inputs import Inputs
from fwdfwd.data.schema import Schema
from fwdfwd.data.splits import Splits
from fwdfwd.errors import DataError, RunError, translate_memory_errors
from fwdfwd.methods.settings import Settings
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.input_checks import check_inputs
from fwdfwd.model.language_model import LanguageModel
from fwdfwd.model.model import Model
from fwdfwd.runs.custom_components import (
    Blocks,
    compute_component_digests,
    get_initial_weights,
    read_initial_components,
    read_verified_settings,
    use_components,
)
from fwdfwd.runs.directory import RunDirectory
from fwdfwd.runs.language import LanguageRecorder
from fwdfwd.runs.memory import check_memory
from fwdfwd.runs.recording import OnEpoch, RunRecorder
from fwdfwd.runs.records import Manifest, Metrics, TestSplitOrigin
from fwdfwd.runs.regression import RegressionRecorder
from fwdfwd.runs.run import Run
from fwdfwd.tasks import create_task
from fwdfwd.training.cross_validation import cross_validate
from fwdfwd.training.setup import TrainingSetup, build_model, prepare_training
from fwdfwd.training.strategy import SINGLE_PROCESS, TrainingStrategy
from fwdfwd.training.trainer import OnStep

log = logging.getLogger(__name__)


@translate_memory_errors()
def start_run(
    inputs: Inputs,
    settings: Settings,
    recipe: str,
    device: torch.device,
    out: StrPath | None,
    overwrite: bool,
    tensorboard: bool = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    strategy: TrainingStrategy = SINGLE_PROCESS,
    fold_count: int | None = None,
) -> Run:
    """Train a new run. Nothing is written until the data is checked and the network is built."""
    strategy.check_supported(settings, device)
    if device.type == "cpu" and strategy.process_count == 1:
        check_memory(settings)
    start_time = time.perf_counter()
    settings = settings.with_absolute_paths()
    splits, fingerprints = inputs.split(settings.validation)
    schema = inputs.dataset.schema
    setup = prepare_training(settings, splits, schema, device, held_layers=strategy.held_layers)
    test_origin = _get_test_origin(inputs, splits)
    _check_splits(setup, schema, test_origin)
    folds = {}
    if fold_count:
        start_time -= time.perf_counter()  # The folds do not count in `train_seconds`.
        validation = inputs.read_validation(settings.validation)
        folds = cross_validate(inputs.dataset, validation, settings, fold_count, device)
        start_time += time.perf_counter()
    manifest = Manifest(
        fwdfwd_version=fwdfwd.__version__,
        recipe=recipe,
        device=str(device),
        threads=torch.get_num_threads(),
        classes=splits.train.get_classes(),
        bins=list(setup.model.task.bins),
        shape=setup.model.shape,
        data=inputs.data_path,
        test=inputs.test_path,
        test_split=test_origin,
        fingerprints=fingerprints,
        input_schema=schema,
        tensorboard=tensorboard,
        part_digests=compute_component_digests(setup.settings),
        cross_validation=folds,
    )

    if out is None:
        directory = RunDirectory.create_unique(f"{Path(manifest.data or 'arrays').stem}-{recipe}")
    else:
        directory = RunDirectory(out)
    with directory.lock():
        directory.check_available(overwrite)
        directory.staging.discard()
        if directory.has_results:
            directory = directory.staging
        initial_weights = get_initial_weights(setup.settings)
        directory.initialise(manifest, setup.settings, splits.seen_hashes, initial_weights)
        recorder_class = _select_recorder(manifest)
        recorder = recorder_class(directory, manifest, setup, device, strategy, start_time)
        return recorder.train(on_step, on_epoch)


@translate_memory_errors()
def resume_run(
    directory: RunDirectory,
    read_inputs: Callable[[Manifest], Inputs],
    device: str | None,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    strategy: TrainingStrategy = SINGLE_PROCESS,
    verify_data: bool = False,
    blocks: Blocks | None = None,
) -> Run:
    """Finish the run, or the run that was replacing it when it was interrupted.

    `read_inputs` is called only if there is training left to do, or with `verify_data`.
    """
    directory.read_manifest()  # Locking would create a directory that does not exist.
    with directory.lock():
        staging = directory.staging
        # An estimator's interrupted save has no fingerprints, and cannot be continued.
        if staging.is_initialised and staging.read_manifest().fingerprints:
            directory = staging
            log.info("Continuing an interrupted overwrite. To abandon it, delete %s", staging.path)
        else:
            staging.discard()
        manifest = directory.read_manifest()
        settings = read_verified_settings(directory, manifest, blocks)
        if directory.has_checkpoint and directory.restore_checkpoint({}).is_final:
            if verify_data:
                _split_original_data(read_inputs(manifest), manifest, settings)
            directory.commit()
            return load_run(directory, device or "auto")
        torch_device = select_device(device or manifest.device)
        select_precision(settings.precision, torch_device)  # Warns if the precision is slow here.
        strategy.check_supported(settings, torch_device)
        inputs = read_inputs(manifest)
        start_time = time.perf_counter()

        splits = _split_original_data(inputs, manifest, settings)
        task = create_task(manifest.classes, manifest.bins)
        schema = manifest.input_schema
        held_layers = strategy.held_layers
        if directory.has_checkpoint:
            model = build_model(settings, manifest.shape, task, schema, held_layers=held_layers)
            setup = TrainingSetup(settings, model, splits)
        else:
            with use_components(read_initial_components(directory, settings)):
                setup = prepare_training(
                    settings, splits, schema, torch_device, task, held_layers=held_layers
                )
            setup = setup._replace(settings=settings)
        if setup.model.shape != manifest.shape:
            raise DataError(
                f"{settings.vectors} has changed since the run started. Train a new one."
            )
        recorder_class = _select_recorder(manifest)
        recorder = recorder_class(directory, manifest, setup, torch_device, strategy, start_time)
        return recorder.train(on_step, on_epoch)


@translate_memory_errors()
def load_run(directory: RunDirectory, device: str, blocks: Blocks | None = None) -> Run:
    """Build the run's model on `device`, with the weights of its last checkpoint."""
    manifest = directory.read_manifest()
    settings = read_verified_settings(directory, manifest, blocks)
    path = directory.path
    if not directory.has_checkpoint:
        raise RunError(f"{path} has no checkpoint. Train it with: fwdfwd resume {path}")
    task = create_task(manifest.classes, manifest.bins)
    model = build_model(settings, manifest.shape, task, manifest.input_schema)
    metrics = directory.restore_checkpoint(model.state_dict(), require_history=False)
    if directory.read_manifest().model_dump_json() != manifest.model_dump_json():
        raise RunError(f"{path} was overwritten while it was being loaded. Load it again.")
    if directory.staging.is_initialised:
        log.info("An overwrite of %s has not finished. This is the previous run.", path)
    if calibration := metrics.calibration or metrics.summary:
        scales = model.calibration.scales | calibration.scales
        model.calibration = Calibration(scales, calibration.exits)
    elif 0 < len(metrics.history) < settings.epochs:
        warnings.warn(
            f"{path} has trained {len(metrics.history)} of {settings.epochs} epochs. "
            f"Finish it with: fwdfwd resume {path}",
            stacklevel=4,
        )
    model.to(select_device(device))
    run_class = _select_recorder(manifest).run_class
    return run_class(path, metrics.summary, metrics.history, settings, manifest, model)


def save_model(
    out: StrPath,
    overwrite: bool,
    model: Model,
    settings: Settings,
    schema: Schema,
    recipe: str,
    seen_hashes: Array | None,
) -> Run:
    """Write a model that was trained in memory as a run directory, which has no history."""
    manifest = Manifest(
        fwdfwd_version=fwdfwd.__version__,
        recipe=recipe,
        device=str(model.device),
        threads=torch.get_num_threads(),
        classes=model.task.classes.tolist(),
        bins=list(model.task.bins),
        shape=model.shape,
        input_schema=schema,
        part_digests=compute_component_digests(settings),
    )
    directory = RunDirectory(out)
    directory.check_available(overwrite)  # Before locking, which writes a file.
    with directory.lock():
        directory.check_available(overwrite)
        staging = directory.staging
        staging.discard()
        try:
            staging.initialise(manifest, settings, seen_hashes)
            metrics = Metrics(history=[], calibration=model.calibration)
            staging.save_checkpoint(model.state_dict(), metrics)
            staging.commit()
        finally:
            staging.discard()  # An incomplete save cannot be resumed.
    return load_run(directory, str(model.device))


def _select_recorder(manifest: Manifest) -> type[RunRecorder]:
    if manifest.bins:
        return RegressionRecorder
    return LanguageRecorder if manifest.input_schema.is_corpus else RunRecorder


def _get_test_origin(inputs: Inputs, splits: Splits) -> TestSplitOrigin:
    if not splits.test:
        return "none"
    return "given" if (inputs.test or inputs.dataset.test) is splits.test else "held out"


def _check_splits(setup: TrainingSetup, schema: Schema, test_origin: TestSplitOrigin) -> None:
    """Raise now the errors that evaluation would raise after training."""
    settings, model, splits, _ = setup
    is_given = {"test": test_origin == "given", "validation": isinstance(settings.validation, str)}
    for name, split in splits.get_labelled_splits().items():
        if is_given.get(name):
            check_inputs(model, schema, split, f"The {name} data")
        if isinstance(model, LanguageModel):
            model.encode_corpus(sample_corpus(split.x, 1 << 12), f"The {name} text")
        elif model.task.output_size:
            model.task.encode_targets(split.labels)
    model.task.compute_sampling_weights(settings.class_weight, np.ones(model.task.output_size))


def _split_original_data(inputs: Inputs, manifest: Manifest, settings: Settings) -> Splits:
    """Return the splits, or raise DataError if they differ from those that the run started with."""
    if not manifest.fingerprints:
        raise DataError("An estimator saved this run, so it cannot be resumed on any data.")
    splits, fingerprints = inputs.split(settings.validation)
    if changed_keys := {key for key, _ in fingerprints.items() ^ manifest.fingerprints.items()}:
        keys = ("data", "test", "validation", "unlabelled")
        key = next((key for key in keys if key in changed_keys), "data")
        split_name = "training" if key == "data" else key
        raise DataError(
            f"The {split_name} data has changed since the run started, or is missing. Pass the "
            "original with --data or --test (in Python, data= or test=), or train a new run."
        )
    return splits
