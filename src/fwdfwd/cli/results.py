"""Formats results for standard output."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fwdfwd.reports.terminology import get_mode_name, get_score_name

if TYPE_CHECKING:
    from fwdfwd.methods.settings import Settings
    from fwdfwd.model.evaluation import Evaluation
    from fwdfwd.model.language_model import TextEvaluation
    from fwdfwd.model.regression import RegressionEvaluation, TargetErrors
    from fwdfwd.nn.networks import Inference
    from fwdfwd.runs.records import Summary
    from fwdfwd.runs.run import Run


MAX_LISTED_CLASSES = 20
NUMBER = re.compile(r"-?\d+([.,]\d+)?")
FOLD_TITLES = {
    "error": "error (%)",
    "balanced_accuracy": "balanced accuracy (%)",
    "auc": "AUC",
    "log_loss": "log-loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


def format_summary(run: "Run", summary: "Summary", plugins: Sequence[Path]) -> str:
    """Format a finished run's results, and the commands that use it with its `plugins`."""
    lines = ["", *run.manifest.input_schema.format_summary()]
    lines += [f"Excluded {reason}: {count:,}" for reason, count in summary.excluded.items()]
    if len(run.classes):
        are_numbers = all(NUMBER.fullmatch(str(label)) for label in run.classes.tolist())
        may_be_measured = are_numbers and len(run.classes) > 2 and bool(run.columns)
        advice = " If they are measurements, pass --task regression." if may_be_measured else ""
        lines.append(f"Task: classification, of {len(run.classes):,} classes.{advice}")
    if run.settings.is_language_model:
        lines += _format_test_loss(summary)
    elif run.task == "regression":
        lines += _format_regression_summary(run, summary)
    elif not len(run.classes):
        lines.append("There were no labels, so the run gives features, and has no error to report.")
    elif summary.test_error is None:
        lines.append("There was no test split, or there were too few labelled rows for one.")
    else:
        row_noun = "held-out rows" if summary.test_split == "held out" else "rows"
        errors = _format_errors(summary.test_errors, summary.inference, run.settings)
        lines.append(f"Test error on {summary.splits['test']:,} {row_noun}: {errors}")
        lines += _format_layers(summary, run.settings)
        lines += _format_class_metrics(summary, summary.test_auc, summary.test_log_loss)
    lines += _format_folds(summary)
    lines.append(
        f"Trained to epoch {summary.epochs} in {summary.train_seconds:.1f} s "
        f"({summary.samples_per_second:,.0f} samples/s). The run is in {run.path}"
    )
    arguments = format_arguments(run.path, plugins)
    data = shlex.quote(run.manifest.test or run.manifest.data or "DATA")
    lines.append("Next:")
    if run.task in ("classification", "regression"):
        lines.append(f"  fwdfwd evaluate {arguments} {data}")
        lines.append(f"  fwdfwd predict {arguments} {data} > predictions.csv")
    if run.settings.is_language_model:
        lines.append(f"  fwdfwd generate {arguments} --prompt TEXT")
    if not run.settings.needs_labels:
        lines.append(f"  fwdfwd embed {arguments} {data} --out features.npy")
    lines.append(f"  fwdfwd report {arguments}")
    return "\n".join(lines)


def format_evaluation(evaluation: "Evaluation", settings: "Settings") -> str:
    """Format the errors by mode, layer and class of a run with these `settings`."""
    errors = _format_errors(evaluation.errors, evaluation.inference, settings)
    lines = [f"Error on {evaluation.rows:,} rows: {errors}"]
    lines += _format_layers(evaluation, settings)
    lines += _format_class_metrics(evaluation, evaluation.auc, evaluation.log_loss)
    if evaluation.training_rows:
        lines.append(
            f"Error on the {evaluation.training_rows:,} rows that the run was trained or validated "
            f"on: {evaluation.training_error:.2f}%"
        )
    return "\n".join(lines)


def format_regression_evaluation(evaluation: "RegressionEvaluation") -> str:
    """Format the errors of each target, and the coverage of the intervals."""
    lines = _format_targets(f"On {evaluation.rows:,} rows", evaluation.targets, evaluation.coverage)
    if evaluation.training_rows:
        lines.append(
            f"RMSE on the {evaluation.training_rows:,} rows that the run was trained or validated "
            f"on: {_format_number(evaluation.training_rmse)}"
        )
    return "\n".join(lines)


def format_text_evaluation(evaluation: "TextEvaluation") -> str:
    """Format a language model's loss, and that of each block."""
    lines = [
        f"Loss on {evaluation.tokens:,} tokens, in windows of {evaluation.context_length}: "
        f"{evaluation.loss:.3f} nats per token, {evaluation.bits_per_byte:.3f} bits per byte",
        *_format_layer_losses(evaluation.layer_losses),
    ]
    if evaluation.unknown_tokens:
        lines.append(f"Characters that the model was not trained on: {evaluation.unknown_tokens:,}")
    return "\n".join(lines)


def format_arguments(path: Path, plugins: Sequence[Path]) -> str:
    return shlex.join([*(f"--plugin={file}" for file in plugins), str(path)])


def _format_errors(
    errors: Mapping["Inference", float], first_mode: "Inference", settings: "Settings"
) -> str:
    modes = sorted(errors, key=lambda mode: mode != first_mode)
    return ", ".join(f"{errors[mode]:.2f}% by {get_mode_name(settings, mode)}" for mode in modes)


def _format_test_loss(summary: "Summary") -> list[str]:
    if summary.test_loss is None:
        return ["The text was too short for a test split."]
    noun = "held-out tokens" if summary.test_split == "held out" else "tokens"
    return [
        f"Test loss on {summary.test_tokens:,} {noun}, in windows of {summary.context_length}: "
        f"{summary.test_loss:.3f} nats per token, {summary.test_bits_per_byte:.3f} bits per byte",
        *_format_layer_losses(summary.layer_losses),
    ]


def _format_layer_losses(losses: Sequence[float]) -> list[str]:
    return [f"  block {number}: {loss:.3f} alone" for number, loss in enumerate(losses, 1)]


def _format_regression_summary(run: "Run", summary: "Summary") -> list[str]:
    advice = " If its values are classes, pass --task classification."
    names = ", ".join(repr(bins.name) for bins in run.manifest.bins)
    lines = [f"Task: regression, of {names}.{advice if len(run.manifest.bins) == 1 else ''}"]
    if not summary.targets:
        return [*lines, "There were too few rows for a test split."]
    row_noun = "held-out rows" if summary.test_split == "held out" else "rows"
    title = f"Test on {summary.splits['test']:,} {row_noun}"
    return lines + _format_targets(title, summary.targets, summary.test_coverage)


def _format_targets(
    title: str, targets: Mapping[str, "TargetErrors"], coverage: float | None
) -> list[str]:
    lines = []
    for name, errors in targets.items():
        subject = f"{title}, {name!r}" if len(targets) > 1 else title
        r2 = "" if errors.r2 is None else f", R² {errors.r2:.4f}"
        lines.append(
            f"{subject}: RMSE {_format_number(errors.rmse)}, MAE {_format_number(errors.mae)}{r2}. "
            f"Always predicting the mean has RMSE {_format_number(errors.baseline_rmse)}."
        )
    if coverage is not None:
        lines.append(f"The 90% interval holds {coverage:.1f}% of the values.")
    return lines


def _format_folds(summary: "Summary") -> list[str]:
    if not (folds := summary.cross_validation):
        return []
    lines = [
        f"Cross-validation, mean ± deviation of {len(next(iter(folds.values())).values)} folds:"
    ]
    for name, values in folds.items():
        mean, deviation = map(_format_number, (values.mean, values.std))
        lines.append(f"  {FOLD_TITLES[name]}: {mean} ± {deviation}")
    return lines


def _format_number(value: Any) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format_class_metrics(
    result: "Evaluation | Summary", auc: float | None, log_loss: float | None
) -> list[str]:
    lines = [
        f"Balanced accuracy {result.balanced_accuracy:.2f}%. The majority-class baseline, always "
        f"{result.majority_class!r}, has {result.baseline_error:.2f}% error.",
        _format_percentages("recall", result.recall),
    ]
    if result.precision_by_class:
        lines.append(_format_percentages("precision", result.precision_by_class))
    if auc is not None:
        lines.append(
            f"AUC {auc:.4f}, and log-loss {log_loss:.4f}. A constant prediction has 0.5 and "
            f"{result.baseline_log_loss:.4f}."
        )
    return lines


def _format_percentages(name: str, values: Mapping[str, float]) -> str:
    title = name.capitalize()
    items = list(values.items())
    if len(items) > MAX_LISTED_CLASSES:
        title = f"Lowest {name}"
        items = sorted(items, key=lambda item: item[1])[:MAX_LISTED_CLASSES]
    return f"{title}: " + ", ".join(f"{label!r} {value:.1f}%" for label, value in items)


def _format_layers(result: "Evaluation | Summary", settings: "Settings") -> list[str]:
    return [
        f"  layer {number}: {layer.error:5.2f}% alone; {get_score_name(settings)} "
        f"{layer.positive_goodness:.3f} for true labels, {layer.negative_goodness:.3f} for wrong "
        "ones"
        for number, layer in enumerate(result.layers, 1)
    ]
