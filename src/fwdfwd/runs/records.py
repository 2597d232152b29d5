"""The JSON records of a run."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from fwdfwd.data.schema import Schema
from fwdfwd.model.calibration import Calibration, Exit
from fwdfwd.model.evaluation import LayerReport
from fwdfwd.model.regression import TargetErrors
from fwdfwd.nn.networks import Inference
from fwdfwd.tasks.classification import Label
from fwdfwd.tasks.regression import Bins
from fwdfwd.training.cross_validation import FoldValues

FORMAT = 2

TestSplitOrigin = Literal["given", "held out", "none"]


class Metric(NamedTuple):
    """What runs are ranked by. `Epoch` and `Summary` have it as validation_NAME and test_NAME."""

    name: str
    title: str
    unit: str
    number_format: str
    suffix: str

    def get_value(self, record: "Epoch | Summary", split: str) -> float | None:
        """Return the metric of the "validation" or the "test" split."""
        return getattr(record, f"{split}_{self.name}")

    def format_label(self, split: str) -> str:
        return f"{split} {self.title}" + (f" ({self.unit})" if self.unit else "")

    def format_value(self, value: float) -> str:
        return f"{value:{self.number_format}}{self.suffix}"


ERROR = Metric("error", "error", "%", ".2f", "%")
LOSS = Metric("loss", "loss", "nats per token", ".3f", "")
RMSE = Metric("rmse", "RMSE", "", ".6g", "")


def get_metric(record: "Epoch | Summary") -> Metric:
    """Return the metric that `record` has."""
    for metric in LOSS, RMSE:
        if any(metric.get_value(record, split) is not None for split in ("validation", "test")):
            return metric
    return ERROR


class Manifest(BaseModel):
    """What is fixed when a run starts. `data` and `test` are None for arrays in memory.

    `shape` is that of a raw row, or the encoder's if the inputs need one.
    """

    format: int = FORMAT
    fwdfwd_version: str
    recipe: str
    device: str
    threads: int
    classes: list[Label]
    bins: list[Bins] = []  # Of each numeric target.
    shape: tuple[int, ...]
    data: str | None = None
    test: str | None = None
    test_split: TestSplitOrigin = "none"
    fingerprints: dict[str, str] = {}
    input_schema: Schema = Schema()
    tensorboard: bool = False
    part_digests: dict[str, dict[str, str]] = {}  # By component name, then by kind.
    cross_validation: dict[str, FoldValues] = {}


class Epoch(BaseModel):
    """`losses` has one mean for each local loss, and `train_seconds` counts from the start."""

    epoch: int
    epochs: int
    losses: list[float]
    validation_error: float | None
    samples_per_second: float
    train_seconds: float
    test_error: float | None = None  # Only with `test_every_epoch`.
    layer_errors: list[float] = []  # On the validation rows, if inference is by goodness.
    # A language model has these in place of the three errors.
    validation_loss: float | None = None
    test_loss: float | None = None
    layer_losses: list[float] = []
    # A regression has these in place of two errors, and each layer's RMSE as `layer_errors`.
    validation_rmse: float | None = None
    test_rmse: float | None = None


class Summary(BaseModel):
    """The outcome of a finished run. Errors are in percent, and None for an absent split.

    `scales` and `exits` are the model's calibration. A language model has losses in nats per token
    in place of errors, and its `splits` are in bytes. A regression has the metrics of
    `RegressionEvaluation`. Metrics of layers, classes and targets are of the test split.
    """

    test_error: float | None = None
    validation_error: float | None = None
    epochs: int
    samples_per_second: float
    train_seconds: float
    inference: Inference
    test_errors: dict[Inference, float] = {}
    layers: list[LayerReport] = []
    splits: dict[str, int]
    test_split: TestSplitOrigin
    precision: str
    device: str
    balanced_accuracy: float | None = None
    recall: dict[str, float] = {}
    majority_class: str | None = None
    baseline_error: float | None = None
    precision_by_class: dict[str, float] = {}
    test_auc: float | None = None
    test_log_loss: float | None = None
    baseline_log_loss: float | None = None
    test_rmse: float | None = None
    test_mae: float | None = None
    test_r2: float | None = None
    test_coverage: float | None = None
    validation_rmse: float | None = None
    baseline_rmse: float | None = None
    targets: dict[str, TargetErrors] = {}
    layer_rmse: list[float] = []
    cross_validation: dict[str, FoldValues] = {}
    test_loss: float | None = None
    validation_loss: float | None = None
    test_bits_per_byte: float | None = None
    validation_bits_per_byte: float | None = None
    test_tokens: int | None = None
    layer_losses: list[float] = []
    context_length: int | None = None
    excluded: dict[str, int] = {}
    scales: dict[Inference, float] = {}
    exits: list[Exit] | None = None


class Metrics(BaseModel):
    """`calibration` exists from the last epoch on. An estimator's run has nothing else."""

    history: list[Epoch]
    summary: Summary | None = None
    calibration: Calibration | None = None

    @property
    def is_final(self) -> bool:
        return bool(self.summary or (self.calibration and not self.history))
