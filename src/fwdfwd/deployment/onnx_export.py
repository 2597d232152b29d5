"""`fwdfwd.export`: a model as an ONNX file, checked against the model before it is written."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fwdfwd
from fwdfwd import api
from fwdfwd.core.outputs import StrPath, check_replaceable, write_file
from fwdfwd.data.dataset import Array
from fwdfwd.data.preprocessing.table_encoder import TableEncoder
from fwdfwd.data.readers.sources import Source
from fwdfwd.data.schema import format_names
from fwdfwd.deployment.sample_rows import (
    BATCH_ROWS,
    find_real_rows,
    generate_random_rows,
    sample_rows,
)
from fwdfwd.errors import ExportError
from fwdfwd.model.language_model import LanguageModel
from fwdfwd.model.model import Model
from fwdfwd.nn.networks import Inference, LayerChoice
from fwdfwd.runs.run import Run
from fwdfwd.tasks.regression import Regression

log = logging.getLogger(__name__)

INPUT_NAME = "input"
PRODUCER = "fwdfwd"
OPSET = 18
MAX_BYTES = 2_000_000_000
TOLERANCE = 1e-3
SIGNATURE = b"\x12\x06" + PRODUCER.encode()  # The protobuf field `producer_name`.
MAX_OUTLIER_FRACTION = 0.005  # Rounding can move a row across a custom component's discontinuity.
DEBUG_FIELDS = "doc_string", "metadata_props"
EXPORTER_LOGGERS = "torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir"


class InferenceModule(nn.Module):
    """Maps raw rows to probabilities or numeric targets, or to features if `mode` is None."""

    def __init__(self, model: Model, mode: Inference | None, voters: LayerChoice | None) -> None:
        super().__init__()
        self.model = model
        self.mode = mode
        self.voters = voters

    def forward(self, raw: Tensor) -> Tensor:
        if isinstance(self.model.encoder, TableEncoder):
            raw = self.model.encoder.expand_numbers(raw)
        inputs = self.model.features(raw)
        if self.mode is None:
            return self.model.network.extract_features(inputs)
        logits = self.model.compute_logits(inputs, self.mode, self.voters)
        if isinstance(self.model.task, Regression):
            return self.model.task.compute_moments(logits)[:, 0]
        return logits.softmax(1)

    @property
    def output_name(self) -> str:
        if self.mode is None:
            return "features"
        return "predictions" if self.model.task.bins else "probabilities"

    def is_close(self, actual: Array, expected: Array) -> bool:
        """Compare two outputs. The tolerance of a numeric target is relative to its range."""
        tolerance: Any = TOLERANCE
        if self.output_name == "predictions":
            tolerance *= np.array([np.ptp(bins.values) for bins in self.model.task.bins])
        is_equal = np.isclose(actual, expected, atol=tolerance).all(1)
        return bool(is_equal.mean() >= 1 - MAX_OUTLIER_FRACTION)


def export(
    run: Any,
    path: StrPath,
    *,
    inference: Inference | None = None,
    voters: LayerChoice | None = None,
    features: bool = False,
    data: Source = None,
    overwrite: bool = False,
) -> Path:
    """Write a model as an ONNX file, and return its path.

    The input is raw rows, (rows, ...): float32, or float64 if rounding them to float32 would change
    the outputs. The output is probabilities, (rows, classes), or the predictions of a regression,
    (rows, targets). The metadata has `classes` or `targets`, and a table's `columns`, as JSON, and
    `input_dtype`.

    Args:
        run: A `Run`, its directory, or a fitted estimator.
        path: The output file, which must end in .onnx.
        inference: "readout" or "goodness". The default is the model's own mode.
        voters: The layers whose scores are summed, for inference by goodness.
        features: Whether to output the features of `transform`, as a run without labels does.
        data: The rows on which the file is verified. The default is the training data, if it can be
            found.
        overwrite: Whether to replace a file at `path` that fwdfwd did not write.

    Raises:
        ExportError: The model cannot be converted, or ONNX Runtime gives different outputs.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or not path.parent.is_dir():
        raise ExportError(f"{path} must end in .onnx, and be in a directory that exists.")
    owner = _load_model_owner(run)
    model = copy.deepcopy(owner.model if isinstance(owner, Run) else owner.model_).cpu()
    if isinstance(model, LanguageModel):
        raise ExportError("A language model cannot be exported. Use `fwdfwd generate` to run it.")
    features = features or not model.task.output_size
    if features and (inference or voters):
        raise ExportError("The export gives features, which take no inference mode or voters.")
    mode = None if features else model.network.select_mode(inference, voters)
    _check_exportable(model)
    check_replaceable(path, SIGNATURE, overwrite, ExportError)
    module = InferenceModule(model, mode, voters).eval()
    samples = [generate_random_rows(model)]
    if real_rows := find_real_rows(owner, data):
        samples.append(sample_rows(model, real_rows))
    expected = [_run_model(module, rows) for rows in samples]
    rounded = [_run_model(module, rows.float()) for rows in samples]
    dtype = torch.float32 if all(map(module.is_close, rounded, expected)) else torch.float64
    onnxruntime = _import_onnxruntime()  # Before the converter can import it.
    proto = _convert_to_onnx(module, samples[0][:3].to(dtype))
    for key, value in _create_metadata(model, mode, dtype).items():
        proto.metadata_props.add(key=key, value=value)
    proto.producer_name = PRODUCER
    proto.producer_version = fwdfwd.__version__
    content = proto.SerializeToString()
    actual = _run_onnx(onnxruntime, content, [rows.to(dtype) for rows in samples])
    if not all(map(module.is_close, actual, expected)):
        raise ExportError(
            "ONNX Runtime's outputs differ from the model's, so nothing was written. A component "
            "that is random or stateful cannot be exported."
        )
    write_file(path, content, ExportError)
    if dtype is torch.float64:
        log.warning(
            "The input of %s is float64, because float32 cannot represent this data's values "
            "precisely enough. Pass the original values, without rounding them to float32.",
            path,
        )
    return path


def _load_model_owner(run: Any) -> Any:
    """Return a `Run` or a fitted estimator."""
    if hasattr(run, "fit") and not hasattr(run, "model_"):
        raise ExportError(
            f"Export takes a run or a fitted estimator of fwdfwd, not this {run!r:.60}."
        )
    return run if isinstance(run, Run) or hasattr(run, "fit") else api.load(run, device="cpu")


def _check_exportable(model: Model) -> None:
    if isinstance(model.encoder, TableEncoder):
        if names := [column.name for column in model.encoder.columns if column.kind != "number"]:
            raise ExportError(
                f"Only tables of numbers can be exported, and this one has categories, dates or "
                f"text: {format_names(names)}. Encode them as numbers yourself, or --ignore them."
            )
    elif model.encoder:
        raise ExportError(
            "A model of text or of a wide sparse matrix cannot be exported: its input is not a "
            "dense array of numbers. Serve it with fwdfwd.load."
        )
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MAX_BYTES:
        raise ExportError("The model is over 2 GB, which is the limit of an ONNX file.")


def _create_metadata(model: Model, mode: Inference | None, dtype: torch.dtype) -> dict[str, str]:
    metadata = {}
    if mode:
        if model.task.bins:
            metadata["targets"] = json.dumps([bins.name for bins in model.task.bins])
        else:
            metadata["classes"] = json.dumps(model.task.classes.tolist())
        metadata["inference"] = mode
    if isinstance(model.encoder, TableEncoder):
        metadata["columns"] = json.dumps([column.name for column in model.encoder.columns])
    metadata["input_dtype"] = str(dtype).removeprefix("torch.")
    return metadata


@torch.no_grad()
def _run_model(module: InferenceModule, rows: Tensor) -> Array:
    return torch.cat([module(batch) for batch in rows.split(BATCH_ROWS)]).numpy()


def _convert_to_onnx(module: InferenceModule, example: Tensor) -> Any:
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[INPUT_NAME],
                output_names=[module.output_name],
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                opset_version=OPSET,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise ExportError(
            "This model cannot be exported. A custom block or component must use only operations "
            f"that PyTorch can trace and ONNX supports. PyTorch reports: {cause}"
        ) from error
    assert program is not None
    proto = program.model_proto
    _clear_debug_fields(proto)
    return proto


def _clear_debug_fields(message: Any) -> None:
    """Clear `DEBUG_FIELDS` at every depth of a protobuf. They hold stack traces and local paths."""
    for field, value in message.ListFields():
        if field.name in DEBUG_FIELDS:
            message.ClearField(field.name)
        elif field.message_type:
            is_repeated = not hasattr(value, "ListFields")
            for child in value if is_repeated else [value]:
                _clear_debug_fields(child)


def _import_onnxruntime() -> Any:
    """Import it without telemetry, which it would otherwise send as soon as it initialises."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For Windows, and if it was imported earlier.
    return onnxruntime


def _run_onnx(onnxruntime: Any, content: bytes, samples: list[Tensor]) -> list[Array]:
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        outputs = []
        for rows in samples:
            feeds = ({INPUT_NAME: batch.numpy()} for batch in rows.split(BATCH_ROWS))
            outputs.append(np.concatenate([session.run(None, feed)[0] for feed in feeds]))
        return outputs
    except Exception as error:  # Its exceptions have no common base class.
        raise ExportError(f"ONNX Runtime cannot run the exported model: {error!s:.300}") from None


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's messages about its internals, and no others."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
        for logger in map(logging.getLogger, EXPORTER_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
