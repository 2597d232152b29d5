"""Classification: one class for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fwdfwd.data.batches import NO_LABEL
from fwdfwd.data.dataset import Array
from fwdfwd.data.labels import normalize_spelling
from fwdfwd.data.schema import format_names
from fwdfwd.errors import DataError, SettingsError
from fwdfwd.tasks.base import ClassWeight, Task

Label = bool | int | float | str


class Classification(Task):
    """Its outputs are the `classes`, and its error is the percentage of wrong predictions."""

    name = "classification"

    def __init__(self, classes: Sequence[Label]) -> None:
        self.classes = np.array(classes)

    def encode_targets(self, labels: Array) -> Tensor:
        distinct_labels, inverse = np.unique(labels, return_inverse=True)
        exact = {name: index for index, name in enumerate(self.classes.tolist())}
        # Another file may have "Pos" for "pos", or 1 for "1". A spelling of two classes is neither.
        normalised: dict[str, int] = {}
        for name, index in exact.items():
            spelling = normalize_spelling(name)
            normalised[spelling] = NO_LABEL if spelling in normalised else index
        indices = np.array(
            [
                exact.get(label, normalised.get(normalize_spelling(label), NO_LABEL))
                for label in distinct_labels.tolist()
            ]
        )
        if (indices == NO_LABEL).all():
            raise DataError(
                f"None of the labels, such as {distinct_labels[:5].tolist()}, is among the model's "
                f"classes, such as {self.classes[:5].tolist()}."
            )
        return torch.from_numpy(indices[inverse])

    def compute_sampling_weights(self, class_weight: ClassWeight, counts: Array) -> Tensor | None:
        if isinstance(class_weight, str):
            return torch.from_numpy(1 / counts.clip(1)) if class_weight == "balanced" else None
        indices = self._match_class_names(class_weight)
        # A fold may lack a class, so an unknown name is an error only if it can be a misspelling.
        unknown = [name for name in class_weight if name not in indices]
        if unknown and len(indices) < self.output_size:
            raise SettingsError(
                f"class_weight names {format_names(unknown)}, but the classes are "
                f"{format_names(self.classes.astype(str).tolist())}."
            )
        weights = torch.ones(self.output_size, dtype=torch.float64)
        for name, index in indices.items():
            weights[index] = class_weight[name]
        if not weights.any():
            raise SettingsError("class_weight cannot be 0 for every class.")
        return weights

    def compute_error(self, predicted: Array, targets: Tensor) -> float:
        return 100 * int((predicted != targets.numpy()).sum()) / len(predicted)

    def compute_metrics(self, predicted: Array, labels: Array) -> dict[str, Any]:
        """Return each class's recall and precision, and the scores of a constant prediction."""
        distinct_labels, label_indices = np.unique(labels, return_inverse=True)
        targets = self.encode_targets(distinct_labels).numpy()
        # Spellings of one class are merged, and a label that training never saw keeps its name.
        names = np.where(
            targets >= 0, self.classes.astype(str)[targets], distinct_labels.astype(str)
        )
        names, first_indices, name_indices = np.unique(names, True, True)
        row_groups = name_indices[label_indices]
        counts = np.bincount(row_groups)
        is_right = predicted == targets[label_indices]
        recalls = 100 * np.bincount(row_groups, is_right) / counts
        order = np.argsort(targets[first_indices] % (self.output_size + 1), kind="stable")
        predicted_counts = np.bincount(predicted, minlength=self.output_size)
        right_counts = np.bincount(predicted[is_right], minlength=self.output_size)
        indices = np.flatnonzero(predicted_counts)  # Precision is undefined for the other classes.
        precisions = 100 * right_counts[indices] / predicted_counts[indices]
        fractions = counts / len(labels)
        return {
            "precision_by_class": dict(
                zip(self.classes[indices].astype(str).tolist(), precisions.tolist(), strict=True)
            ),
            "baseline_log_loss": float(fractions @ np.log(1 / fractions)),
            "balanced_accuracy": float(recalls.mean()),
            "recall": dict(zip(names[order].tolist(), recalls[order].tolist(), strict=True)),
            "majority_class": str(names[counts.argmax()]),
            "baseline_error": 100 * float(1 - counts.max() / len(labels)),
        }

    def _match_class_names(self, class_weight: Mapping[str, float]) -> dict[str, int]:
        """Return the class index of each key that names a class. TOML's keys are all strings."""
        classes = self.classes.tolist()
        indices = {normalize_spelling(name): index for index, name in enumerate(classes)}
        if self.classes.dtype == bool:
            indices |= {"0": 0, "1": 1}
        indices |= {f"{name}.0": index for name, index in indices.items()}
        indices |= {str(name): index for index, name in enumerate(classes)}
        matches = {k: indices.get(k, indices.get(normalize_spelling(k))) for k in class_weight}
        return {name: index for name, index in matches.items() if index is not None}
