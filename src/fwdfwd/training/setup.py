"""Turns settings and data into an untrained model, and the method that trains it."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fwdfwd.core import rng
from fwdfwd.data.batches import NO_LABEL
from fwdfwd.data.dataset import Split
from fwdfwd.data.preprocessing.encoder import Encoder
from fwdfwd.data.preprocessing.features import Features, Unscaled
from fwdfwd.data.preprocessing.tokenizers import Tokenizer
from fwdfwd.data.schema import Schema
from fwdfwd.data.selections import InMemoryRows, Selection
from fwdfwd.data.splits import Splits
from fwdfwd.data.token_batches import TokenBatches
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.methods import Method, ModelSpec, Settings, get_method
from fwdfwd.methods.shared.causal_layers import CausalSettings
from fwdfwd.model.calibration import Calibration
from fwdfwd.model.language_model import LanguageModel
from fwdfwd.model.model import Model
from fwdfwd.model.regression import RegressionModel
from fwdfwd.nn.layers import Dense
from fwdfwd.nn.networks import Network
from fwdfwd.tasks import Task, create_task
from fwdfwd.tasks.language_modelling import LanguageModelling
from fwdfwd.tasks.regression import Regression
from fwdfwd.training.auto_settings import (
    resolve_epochs,
    resolve_model_settings,
    resolve_training_settings,
)
from fwdfwd.training.encoders import build_empty_encoder, fit_cached_encoder, fit_encoder


class TrainingSetup(NamedTuple):
    """What a `Trainer` starts from.

    Attributes:
        settings: With every "auto" resolved.
        model: With fitted features.
        splits: The data.
        rows: The encoded training rows, if fitting has produced them.
    """

    settings: Settings
    model: Model
    splits: Splits
    rows: Selection | TokenBatches | None = None


def prepare_training(
    settings: Settings,
    splits: Splits,
    schema: Schema,
    device: torch.device,
    task: Task | None = None,
    use_cache: bool = True,
    held_layers: range | None = None,
) -> TrainingSetup:
    """Resolve the settings, fit the preprocessing on the training rows, and build the network.

    Args:
        settings: Validated settings, which may still have "auto" values.
        splits: The data.
        schema: The schema that it was read with.
        device: The device for which to select the precision. The model stays on the CPU.
        task: What the model predicts. The default is fitted on the training rows.
        use_cache: Whether a text encoder may be read from, and written to, the disk cache.
        held_layers: The layers that this process needs, or None for all.
    """
    task = task or _fit_task(settings, splits.train, schema)
    train = splits.get_training_rows(settings.needs_labels)
    settings = resolve_model_settings(settings, train, device)
    fit = fit_cached_encoder if use_cache else fit_encoder
    unlabelled = splits.unlabelled if settings.needs_labels else None
    encoder, encoded_rows = fit(settings, train, unlabelled)
    shape = encoder.shape if encoder else splits.train.x.shape[1:]
    model = build_model(settings, shape, task, schema, encoder, held_layers)
    if isinstance(model, LanguageModel):
        return _prepare_language_training(settings, model, splits)
    _reject_overridden_forward(model.network)
    rows = train.to_selection(encoder) if encoded_rows is None else InMemoryRows(encoded_rows)
    if splits.train.has_numeric_targets:
        strata = torch.from_numpy(splits.train.strata)
    else:
        strata = encode_training_targets(settings, task, splits.train, len(rows))
    model.features.fit(rows, strata, rng.make_generator(settings.seed, "features"))
    settings = resolve_training_settings(settings, model, rows, strata)
    return TrainingSetup(settings, model, splits, rows)


def build_model(
    settings: Settings,
    shape: tuple[int, ...],
    task: Task,
    schema: Schema = Schema(),
    encoder: Encoder | None = None,
    held_layers: range | None = None,
) -> Model:
    """Build an untrained model on the CPU, so that every device starts from the same weights.

    `shape` is that of a raw row, or the encoder's if the inputs need one.
    """
    encoder = encoder or build_empty_encoder(settings, shape, schema)
    if isinstance(encoder, Tokenizer):
        return _build_language_model(settings, encoder, held_layers)
    shape = (encoder.output_size,) if encoder else shape
    features: Features | Unscaled
    if settings.is_sparse:
        features = Unscaled(*shape)
    else:
        unscaled_count = encoder.prescaled_count if schema.columns and encoder else None
        select = 0 if settings.select == "auto" else settings.select
        options = settings.gamma, settings.components, select, unscaled_count, settings.bin_counts
        features = Features(shape, settings.scaling, *options)
    spec = ModelSpec(
        features.output_size, task, shape, settings.get_image_shape(shape), held_layers
    )
    network = build_network(settings, spec)
    calibration = get_training_calibration(settings, network)
    model_class = RegressionModel if isinstance(task, Regression) else Model
    return model_class(features, network, task, calibration, encoder)


def build_network(settings: Settings, spec: ModelSpec) -> Network:
    """Build the method's network. Custom code draws its initial weights from the run's seed."""
    with rng.fork_global_rng(settings.seed, "own layers", enabled=settings.uses_global_rng):
        return get_method(settings.method).build_network(settings, spec)


def get_model_spec(settings: Settings, model: Model) -> ModelSpec:
    """Return the specification that the network of `model` was built for."""
    shape = (model.encoder.output_size,) if model.encoder else model.shape
    return ModelSpec(model.features.output_size, model.task, shape, settings.get_image_shape(shape))


def build_method(settings: Settings, network: Network, spec: ModelSpec) -> Method:
    """Create the method, with its optimizers on the device of `network`."""
    with rng.fork_global_rng(settings.seed, "method", enabled=settings.uses_global_rng):
        method = get_method(settings.method)(network, settings, spec)
    method.check_state()
    # A custom method may have created buffers on the CPU. Other processes' layers have no data.
    is_whole = not any(parameter.is_meta for parameter in network.parameters())
    return method.to(method.state.device) if is_whole else method


def get_training_calibration(settings: Settings, network: Network) -> Calibration:
    """Return the scales of the training losses, which apply until validation rows refit them."""
    return Calibration({mode: settings.get_training_scale(mode) for mode in network.modes})


def encode_training_targets(settings: Settings, task: Task, train: Split, row_count: int) -> Tensor:
    """Return a target for each of `row_count` rows: those of `train`, and then `NO_LABEL`."""
    targets = torch.empty(0, dtype=torch.int64)
    if settings.needs_labels or train.y is not None:
        targets = task.encode_targets(train.labels)
    return F.pad(targets, (0, row_count - len(targets)), value=NO_LABEL)


def make_token_batches(settings: Settings, model: LanguageModel, train: Split) -> TokenBatches:
    """Encode the training text, and return its batches on the CPU."""
    assert isinstance(settings, CausalSettings)
    tokens = model.encoder.encode_corpus(train.x)
    if len(tokens) <= settings.context_length:
        raise DataError(
            f"The training text has {len(tokens):,} tokens, and needs more than context_length = "
            f"{settings.context_length}. Use a longer text, or set a lower context_length."
        )
    return TokenBatches(
        tokens=tokens,
        context_length=settings.context_length,
        batch_size=settings.batch_size,
        epoch_tokens=settings.epoch_tokens,
        epochs=settings.epochs,
        seed=settings.seed,
        device=torch.device("cpu"),
    )


def _fit_task(settings: Settings, train: Split, schema: Schema) -> Task:
    if not train.has_numeric_targets:
        if settings.target_bins:
            raise SettingsError("target_bins has no effect: the task is not regression.")
        return create_task(train.get_classes())
    if not settings.supports_regression:
        raise SettingsError(
            f"The target is a number, and the {settings.method} method does no regression. Use a "
            "recipe such as fast, tables, conv or blocks, or pass --task classification."
        )
    if settings.class_weight != "none":
        raise SettingsError("class_weight has no effect on a regression. Use sample weights.")
    return Regression.fit(train.labels, schema.target_names, settings.target_bins)


def _prepare_language_training(
    settings: Settings, model: LanguageModel, splits: Splits
) -> TrainingSetup:
    assert isinstance(settings, CausalSettings)
    batches = make_token_batches(settings, model, splits.train)
    if settings.ngram_reset_steps == "auto":
        settings = settings.model_copy(update={"ngram_reset_steps": batches.pass_steps})
    settings = resolve_epochs(settings, len(batches))
    return TrainingSetup(settings, model, splits, replace(batches, epochs=settings.epochs))


def _build_language_model(
    settings: Settings, tokenizer: Tokenizer, held_layers: range | None
) -> LanguageModel:
    assert isinstance(settings, CausalSettings)
    size = tokenizer.output_size
    spec = ModelSpec(size, LanguageModelling(tokenizer.size), (size,), held_layers=held_layers)
    network = build_network(settings, spec)
    calibration = get_training_calibration(settings, network)
    return LanguageModel(network, calibration, tokenizer, settings.context_length)


def _reject_overridden_forward(network: Network) -> None:
    for layer in network.layers:
        if isinstance(layer, Dense) and type(layer).forward is not Dense.forward:
            raise SettingsError(
                f"{type(layer).__name__} overrides forward, which training does not call. "
                "Override project or activate, or pass any modules as `blocks`."
            )
