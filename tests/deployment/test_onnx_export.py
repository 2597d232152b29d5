"""Exported models in ONNX Runtime, against the models that they came from."""

import contextlib
import functools
import json
import os
import pickle
import warnings
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import make_blobs, make_reviews, make_stripes, run_command, train_small, train_text
from scipy import ndimage
from table_helpers import make_customers
from torch import nn

import fwdfwd
from fwdfwd.deployment import onnx_export
from fwdfwd.nn import in_numpy


@pytest.fixture(scope="module", autouse=True)
def _cache_operator_registry():
    """PyTorch rebuilds this constant registry in each export, which doubles its time."""
    with pytest.MonkeyPatch.context() as patch:
        with contextlib.suppress(ImportError, AttributeError):
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            create_registry = functools.cache(ONNXRegistry.from_torchlib)
            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(create_registry))
        yield


def run_onnx(rows, dtype=np.float32):
    """Return the outputs and the metadata of model.onnx."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", options)
    (outputs,) = session.run(None, {"input": np.asarray(rows, dtype)})
    return outputs, session.get_modelmeta().custom_metadata_map


def assert_onnx_matches(run, rows, **options):
    for batch in rows[:1], rows:
        expected = run.predict_proba(batch, **options)
        np.testing.assert_allclose(run_onnx(batch)[0], expected, atol=1e-4)
    content = Path("model.onnx").read_bytes()
    for text in '.py"', "stack_trace", Path(fwdfwd.__file__).parent, Path(torch.__file__).parent:
        assert str(text).encode() not in content


def make_timestamps():
    """The class depends on the second within a minute. float32 has steps of 128 seconds here."""
    seconds = np.random.default_rng(0).uniform(0, 60, 300)
    return np.stack([1.7e9 + seconds, seconds % 1], 1), seconds > 30


def make_convolutional_blocks():
    convolution = nn.Conv2d(1, 8, 3)
    first_block = nn.Sequential(nn.Unflatten(1, (1, 8)), convolution, nn.BatchNorm2d(8), nn.ReLU())
    return [first_block, nn.Sequential(nn.MaxPool2d(2), nn.Dropout(0.1))]


def make_transformer_blocks():
    return [nn.Embedding(5, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)]


@pytest.mark.parametrize(
    ("settings", "inference"),
    [
        ({"components": 6}, None),
        ({"recipe": "paper"}, "readout"),
        ({"recipe": "hinton", "activation": "student-t"}, "goodness"),
        ({"recipe": "backprop"}, None),
        ({"recipe": "conv", "pooling": [3, 1], "shortcuts": True}, None),
        ({"recipe": "recurrent"}, "goodness"),
        ({"recipe": "unsupervised"}, None),
    ],
)
def test_probabilities_match_at_any_batch_size(settings, inference, short_readout):
    rows, labels = make_blobs()
    run = train_small((rows, np.array(["bébé", "b", "c"])[labels]), **settings)
    options = ["--inference", inference] if inference else []
    result = run_command("export", run.path, "model.onnx", *options)
    assert (result.exit_code, result.stderr) == (0, "")
    assert_onnx_matches(run, rows, inference=inference)
    assert json.loads(run_onnx(rows)[1]["classes"]) == ["b", "bébé", "c"]


@pytest.mark.parametrize(
    ("make_blocks", "method"),
    [
        (make_convolutional_blocks, "blocks"),
        (make_convolutional_blocks, "backprop"),
        (make_transformer_blocks, "blocks"),
    ],
)
def test_custom_blocks_are_exported(make_blocks, method):
    rows, labels = make_stripes(120)
    if make_blocks is make_transformer_blocks:
        rows = np.random.default_rng(0).integers(5, size=(120, 6))
    torch.manual_seed(0)
    run = fwdfwd.train((rows, labels), blocks=make_blocks(), method=method, epochs=2, device="cpu")
    fwdfwd.export(run, "model.onnx")
    assert_onnx_matches(run, rows)


def test_debug_fields_are_cleared_in_subgraphs_and_functions():
    def make_model(debug_text):
        def annotate(message):
            if debug_text:
                message.doc_string = debug_text
                message.metadata_props.add(key="stack_trace", value=debug_text)
            return message

        node = annotate(onnx.helper.make_node("Relu", ["x"], ["y"]))
        value = annotate(onnx.ValueInfoProto(name="y"))
        tensor = annotate(onnx.numpy_helper.from_array(np.ones(2), "x"))
        subgraph = annotate(onnx.helper.make_graph([node], "branch", [], [value], [tensor]))
        branch_node = onnx.helper.make_node("If", ["flag"], ["y"], then_branch=subgraph)
        graph = onnx.helper.make_graph([branch_node], "main", [], [value])
        function = annotate(onnx.FunctionProto(node=[node]))
        return annotate(onnx.ModelProto(graph=graph, functions=[function]))

    model = make_model('File "model.py", line 1')
    onnx_export._clear_debug_fields(model)
    assert model == make_model(None)


def test_a_table_estimator_is_exported_with_its_scaling_and_missing_values():
    customers = make_customers()
    ages = np.where(np.arange(240) % 5, np.arange(240) % 70, np.nan)
    table = customers[["spend"]].assign(age=ages)
    estimator = fwdfwd.FFClassifier(widths=[16], epochs=5, device="cpu", random_state=0)
    fwdfwd.export(estimator.fit(table, customers.churn), "model.onnx")
    probabilities, metadata = run_onnx(table)
    np.testing.assert_allclose(probabilities, estimator.predict_proba(table), atol=1e-4)
    assert json.loads(metadata["columns"]) == ["spend", "age"]


def test_a_failed_export_names_the_cause_and_writes_nothing():
    Path("model.onnx").write_text("original")
    median_filter = in_numpy(lambda outputs: ndimage.median_filter(outputs, 3))
    for run, cause in [
        (train_text(make_reviews(), epochs=1), "model of text"),
        (train_small(make_customers(), target="churn"), "'plan', 'joined', 'note'"),
        (train_small(between=median_filter), "can trace"),
        (train_small(between=lambda outputs: outputs * torch.rand_like(outputs)), "is random"),
    ]:
        with pytest.raises(fwdfwd.ExportError, match=cause):
            fwdfwd.export(run, "model.onnx", overwrite=True)
    assert Path("model.onnx").read_text() == "original"


@pytest.mark.parametrize("source", ["table file", "arrays"])
def test_timestamps_are_exported_with_a_float64_input(source):
    rows, labels = make_timestamps()
    if source == "arrays":
        run = train_small((rows, labels), widths=[32], epochs=10)
    else:
        rows[::9, 1] = np.nan
        lines = [f"{a:.17g},{b:.17g},{label}" for (a, b), label in zip(rows, labels, strict=True)]
        Path("data.csv").write_text("\n".join(["a,b,label", *lines]).replace("nan", ""))
        run = train_small("data.csv", target="label", widths=[32], epochs=10)
    assert "float64" in run_command("export", run.path, "model.onnx").stderr
    probabilities, metadata = run_onnx(rows, np.float64)
    assert metadata["input_dtype"] == "float64"
    assert (probabilities.argmax(1) == labels).mean() > 0.9
    expected = run.predict_proba(rows if source == "arrays" else "data.csv")
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("source", ["file", "argument", "estimator"])
def test_export_verifies_on_training_rows(source, monkeypatch):
    rows, labels = make_timestamps()
    np.savez("data.npz", x=rows, y=labels)
    if source == "estimator":
        model = fwdfwd.FFClassifier(widths=[8], epochs=1, validation=0).fit(rows, labels)
        assert rows[0].tobytes() not in pickle.dumps(model)
    else:
        model = train_small("data.npz" if source == "file" else (rows, labels))
    monkeypatch.setattr(onnx_export, "_convert_to_onnx", lambda *_: onnx.ModelProto())
    monkeypatch.setattr(onnx_export, "_run_onnx", Mock(return_value=[np.nan] * 2))
    with pytest.raises(fwdfwd.ExportError, match="outputs differ"):
        fwdfwd.export(model, "model.onnx", data=rows if source == "argument" else None)
    _, _, samples = onnx_export._run_onnx.call_args.args
    assert np.isin(torch.cat(samples)[:, 0], rows[:, 0]).sum() >= 100


def test_export_replaces_only_its_own_files_and_disables_telemetry(monkeypatch):
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", Mock())
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    run = train_small(widths=[8], method="backprop")
    path = Path("model.onnx")
    path.write_text("another model")
    with pytest.raises(fwdfwd.ExportError, match=r"model\.onnx.*--overwrite"):
        fwdfwd.export(run, path)
    assert path.read_text() == "another model"
    assert run_command("export", run.path, path, "--overwrite").exit_code == 0
    onnxruntime.disable_telemetry_events.assert_called_once()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    fwdfwd.export(run, path, features=True)
    assert run_onnx(make_blobs()[0])[0].shape == (300, 8)


def test_export_does_not_suppress_unrelated_warnings():
    def warn_during_export(outputs):
        if torch.compiler.is_exporting():
            warnings.warn("from the caller", stacklevel=1)
        return outputs

    with pytest.warns(UserWarning, match="from the caller"):
        fwdfwd.export(train_small(widths=[8], activation=warn_during_export), "model.onnx")
