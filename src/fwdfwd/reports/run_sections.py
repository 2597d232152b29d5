"""The sections of a report on one run, and on a comparison of several."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fwdfwd.config.validation import get_active_values
from fwdfwd.errors import DataError
from fwdfwd.reports import images, language, learning, tables, weights
from fwdfwd.reports.content import Card, Section, Table
from fwdfwd.reports.example_tables import (
    build_mistake_table,
    build_sample_table,
)
from fwdfwd.reports.inspection import (
    Inspection,
    MissingTestRowsError,
    NotApplicable,
    get_distinct_names,
    get_layer_weights,
    summarise_weights,
)
from fwdfwd.reports.terminology import get_score_name
from fwdfwd.runs.records import ERROR, LOSS, get_metric
from fwdfwd.runs.run import Run
from fwdfwd.sweeps.results import format_value

log = logging.getLogger(__name__)

MAX_LISTED_COLUMNS = 500
MAX_COMPARED_CURVES = 8
OTHER_METRICS = {
    "Test AUC": "test_auc",
    "Test log-loss": "test_log_loss",
    "Test MAE": "test_mae",
    "Test R²": "test_r2",
}


def describe_run(inspection: Inspection, title: str, include_contents: bool) -> Section:
    """Return a section with every card that applies to the run.

    Args:
        inspection: The run and its test rows.
        title: The section's heading, which may be empty.
        include_contents: Whether tables of example rows show their contents and IDs.
    """
    run = inspection.run
    section = Section(title, _format_metrics(run))
    _add_training_cards(section, inspection)
    try:
        if run.settings.is_language_model:
            _add_language_cards(section, inspection)
        else:
            _add_test_cards(section, inspection, include_contents)
    except DataError as error:
        if inspection.data is not None:
            raise
        note = "Figures that need the test rows are omitted; pass them with --data."
        log.info("%s %s", note, error)
        # A reader's error can contain a path or a cell value, so the page omits it.
        is_safe = isinstance(error, MissingTestRowsError)
        section.notes.append(f"{note} {error if is_safe else 'The data cannot be read.'}")
    _add_weight_cards(section, inspection)
    if run.columns:
        columns = Table(["Column", "Read as"], list(run.columns.items())[:MAX_LISTED_COLUMNS])
        section.cards.append(Card("Columns", "", columns, is_wide=True, is_collapsed=True))
    settings = Table(["Setting", "Value"], list(_format_settings(run).items()))
    section.cards.append(Card("Settings", "", settings, is_wide=True, is_collapsed=True))
    return section


def compare_runs(runs: Sequence[Run]) -> Section:
    """Return a section with the runs' results, differing settings and learning curves."""
    settings_by_run = [_format_settings(run) for run in runs]
    keys = [
        key
        for key in settings_by_run[0]
        if key != "epochs"  # The metrics include it.
        and all(key in settings for settings in settings_by_run)
        and len({settings[key] for settings in settings_by_run}) > 1
    ]
    metrics_by_run = [_format_metrics(run) for run in runs]
    metric_names = list(dict.fromkeys(name for metrics in metrics_by_run for name in metrics))
    names = get_distinct_names([run.path for run in runs])
    rows = [
        [name, *(metrics.get(n, "–") for n in metric_names), *(settings[key] for key in keys)]
        for name, metrics, settings in zip(names, metrics_by_run, settings_by_run, strict=True)
    ]
    table = Table(["Run", *metric_names, *keys], rows)
    card = Card("Runs", "Results, and the settings that differ.", table, is_wide=True)
    section = Section("Comparison", cards=[card])
    section.add_card(
        "Learning curves",
        f"Of up to {MAX_COMPARED_CURVES} runs that have a validation split.",
        partial(learning.learning_curves, *runs[:MAX_COMPARED_CURVES]),
    )
    return section


def _add_training_cards(section: Section, inspection: Inspection) -> None:
    run = inspection.run
    if not run.summary and run.history:
        section.notes.append(
            f"This run stopped after epoch {len(run.history)} of {run.settings.epochs}."
        )
    metric = get_metric(run.history[-1]) if run.history else ERROR
    if run.history and metric.get_value(run.history[-1], "validation") is None:
        section.notes.append("There is no learning curve, since this run had no validation rows.")
    section.add_card(
        "Learning curve",
        f"The {metric.title} on the validation split after each epoch."
        + (" The last epoch restores the best one." if run.settings.keep_best else ""),
        partial(learning.learning_curves, inspection),
    )
    section.add_card(
        "Losses", "Each loss, averaged over the epoch.", partial(learning.losses, inspection)
    )
    score_name = get_score_name(run.settings)
    section.add_card(
        "Learning curve by layer",
        f"Each layer's {metric.title} on the validation split, by its own {score_name}.",
        partial(learning.layer_curves, inspection),
    )
    section.add_card(
        "Error by layer",
        f"Each layer's error on the test split, by its own {score_name} for each label.",
        partial(learning.layer_errors, inspection),
    )


def _add_language_cards(section: Section, inspection: Inspection) -> None:
    if inspection.data is not None:
        evaluation: Any = inspection.run.evaluate(inspection.data)
        section.metrics["Loss on the given data"] = LOSS.format_value(evaluation.loss)
    section.add_card(
        "Loss by block",
        "Each block's loss on the test text, by its own scores.",
        partial(language.block_losses, inspection),
    )
    section.add_card(
        "Samples",
        "Generated without a prompt. A model can repeat passages of its training text.",
        partial(language.build_sample_table, inspection.run),
        is_wide=True,
    )


def _add_test_cards(section: Section, inspection: Inspection, include_contents: bool) -> None:
    settings = inspection.run.settings
    score_name = get_score_name(settings)
    section.add_card(
        "Predicted against true",
        f"For up to {tables.MAX_POINTS:,} test rows. The line marks exact predictions.",
        partial(tables.predicted_against_true, inspection),
    )
    section.add_card(
        "Column importance",
        "The effect of shuffling one column of the test rows. Correlated columns share theirs.",
        partial(tables.importances, inspection),
    )
    row_noun = "test rows" if inspection.run.model.task.output_size else "rows"
    sample = f"{len(inspection.probe.rows):,} {row_noun}"
    if settings.needs_labels:
        caption = f"For {sample}, with the true label (positive) and a random wrong one (negative)."
    else:
        caption = f"For {sample} (positive), and for mixtures of two of them (negative)."
    if not inspection.run.model.task.bins:
        section.add_card(score_name.capitalize(), caption, partial(learning.goodness, inspection))
    if any(inspection.probe.dead_percentages):
        caption = f"Units whose activation is constant over {sample}."
        section.add_card("Dead units", caption, partial(learning.dead_units, inspection))
    else:
        section.metrics["Dead units"] = "none"
    if not inspection.has_classes:
        return
    row_count = len(inspection.rows)
    total_count = len(inspection.test_split)
    quantifier = "all" if row_count == total_count else f"{row_count:,} of the"
    caption = f"Counts over {quantifier} {total_count:,} test rows."
    section.add_card("Confusion matrix", caption, partial(learning.confusion, inspection))
    has_images = inspection.has_images
    section.add_card(
        "Worst mistakes",
        "The rows whose true class got the lowest probability.",
        partial(images.mistakes, inspection)
        if has_images
        else partial(build_mistake_table, inspection, include_contents),
        is_wide=not has_images,
    )
    section.add_card(
        "Positive and negative samples",
        "The same input with its true label and with a wrong one, and the layers' mean "
        f"{score_name}.",
        partial(images.samples, inspection)
        if has_images
        else partial(build_sample_table, inspection, include_contents),
        is_wide=not has_images,
    )


def _add_weight_cards(section: Section, inspection: Inspection) -> None:
    section.add_card(
        "Weights",
        "Rare large weights show on the log scale.",
        partial(weights.weight_histograms, inspection),
    )
    section.add_card(
        "Weight ranges",
        "Of each layer's matrices and filters, without biases.",
        partial(_build_weight_table, inspection.run),
    )
    section.add_card(
        "First layer",
        "Its matrix, and under it the size of each input's weights.",
        partial(weights.first_layer, inspection),
    )
    section.add_card(
        "Receptive fields",
        "The pixel weights of the first layer's units with the largest norms.",
        partial(images.receptive_fields, inspection),
    )


def _format_metrics(run: Run) -> dict[str, str]:
    if not run.history:  # An estimator saved it.
        return {"Recipe": run.manifest.recipe}
    latest = run.summary or run.history[-1]
    metric = get_metric(latest)
    values = {
        f"Test {metric.title}": metric.get_value(run.summary, "test") if run.summary else None,
        f"Validation {metric.title}": metric.get_value(latest, "validation"),
        "Test bits per byte": run.summary.test_bits_per_byte if run.summary else None,
    }
    metrics = {name: metric.format_value(v) for name, v in values.items() if v is not None}
    for title, key in OTHER_METRICS.items():
        if (value := getattr(run.summary, key, None)) is not None:
            metrics[title] = f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return metrics | {
        "Recipe": run.manifest.recipe,
        "Data": Path(run.manifest.data or "arrays").name,
        "Epochs": str(len(run.history)),
        "Training": f"{latest.train_seconds:.1f} s",
    }


def _format_settings(run: Run) -> dict[str, str]:
    """Return the active settings. Paths lose their directories, which can identify a user."""
    values = {key: format_value(value) for key, value in get_active_values(run.settings).items()}
    return values | {key: Path(path).name for key, path in run.settings.get_paths().items()}


def _build_weight_table(run: Run) -> Table:
    rows = [
        [number, *(f"{value:.3g}" for value in summary)]
        for number, summary in zip(get_layer_weights(run), summarise_weights(run), strict=True)
    ]
    if not rows:
        raise NotApplicable("No layer has weights.")
    return Table(["Layer", "Minimum", "Maximum", "Mean", "Variance"], rows)
