import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.testing import assert_close

from fwdfwd import DataError, SettingsError
from fwdfwd.data.batches import NO_LABEL
from fwdfwd.tasks import create_task


@pytest.mark.parametrize("classes", [["cat", "dog"], [-1, 7], [False, True], [0.5, 2.0]])
def test_decoding_inverts_encoding(classes):
    task = create_task(classes)
    labels = np.array(classes)[[1, 0, 1]]
    targets = task.encode_targets(labels)
    assert targets.tolist() == [1, 0, 1]
    assert np.array_equal(task.decode_predictions(targets.numpy()), labels)


def test_another_spelling_matches_a_class_only_if_it_is_unambiguous():
    task = create_task(["NEG", "Neg", "pos"])
    targets = task.encode_targets(np.array(["POS", "Neg", "neg", "other"]))
    assert targets.tolist() == [2, 1, NO_LABEL, NO_LABEL]
    with pytest.raises(DataError, match="None of the labels"):
        task.encode_targets(np.array(["other"]))


def test_the_loss_takes_indices_or_probabilities_and_ignores_unlabelled_rows():
    task = create_task(range(3))
    scores = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
    probabilities = 0.7 * torch.eye(3)[[2, 0]] + 0.1
    expected = -(probabilities * scores[:2].log_softmax(1)).sum(1)
    assert_close(task.compute_loss(scores[:2], probabilities, reduction="none"), expected)
    assert_close(task.compute_loss(scores, torch.tensor([2, 0, NO_LABEL]), 0.3), expected.mean())


def test_metrics_count_an_unknown_label_as_an_error():
    task = create_task(["b", "c"])
    labels = np.array(["b", "b", "b", "c", "a"])
    predicted = np.array([0, 0, 1, 1, 0])
    metrics = task.compute_metrics(predicted, labels)
    balanced_accuracy = balanced_accuracy_score(labels, task.decode_predictions(predicted))
    assert task.compute_error(predicted, task.encode_targets(labels)) == 40
    assert metrics["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy)
    assert metrics["recall"] == pytest.approx({"b": 200 / 3, "c": 100, "a": 0})
    assert metrics["majority_class"] == "b"
    assert metrics["baseline_error"] == pytest.approx(40)


def test_sampling_weights_follow_class_weight():
    task = create_task([0, 1])
    counts = np.array([4, 1])
    assert task.compute_sampling_weights("none", counts) is None
    assert task.compute_sampling_weights("balanced", counts).tolist() == [0.25, 1]
    assert task.compute_sampling_weights({"1.0": 3}, counts).tolist() == [1, 3]
    with pytest.raises(SettingsError, match="class_weight names '2'"):
        task.compute_sampling_weights({"2": 3}, counts)
    with pytest.raises(SettingsError, match="cannot be 0 for every class"):
        task.compute_sampling_weights({"0": 0, "1": 0}, counts)


def test_a_task_without_classes_has_no_targets():
    task = create_task([])
    assert task.output_size == 0
    with pytest.raises(DataError, match="trained without labels"):
        task.require_targets()
    with pytest.raises(DataError, match="trained without labels"):
        task.encode_targets(np.array([0]))
