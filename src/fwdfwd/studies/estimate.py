"""Estimates a plan's duration and disk usage from a few timed steps of each architecture."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fwdfwd.core.device import select_device
from fwdfwd.data.batches import Batch
from fwdfwd.data.dataset import Split
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.step_state import Progress
from fwdfwd.sweeps.plan import Job
from fwdfwd.sweeps.running import isolate_run
from fwdfwd.tasks import create_task
from fwdfwd.training.auto_settings import resolve_model_settings
from fwdfwd.training.setup import build_method, build_model, get_model_spec

TIMED_STEPS = 4
FORWARD_COST_RATIO = 0.2  # The cost of one pass in evaluation, relative to a training step.
# These are approximate, since measuring them would take longer than an estimate should.
RUN_OVERHEAD_SECONDS = 0.1
WORD2VEC_SECONDS_PER_CHARACTER = 1.5e-6
ENCODING_SECONDS_PER_CHARACTER = 1.2e-7


class NetworkCost(NamedTuple):
    seconds_per_row: float
    checkpoint_bytes: int
    evaluation_passes: int


def estimate_cost(
    jobs: Sequence[Job], device: str, process_count: int, thread_count: int
) -> tuple[float, int]:
    """Return the seconds until the last job ends, and the bytes that their checkpoints take."""
    costs: dict[object, NetworkCost] = {}
    word2vec_seconds: dict[int, float] = {}  # Jobs on the same data share their vectors.
    seconds = 0.0
    byte_count = 0
    for job in jobs:
        settings = job.settings
        inputs = job.data.read_inputs()
        train = inputs.dataset.main
        test = inputs.dataset.test or train
        key = id(inputs), settings.method, tuple(settings.widths), settings.activation == "relu"
        if key not in costs:
            with isolate_run(thread_count):
                costs[key] = _measure_cost(settings, train, select_device(device))
        cost = costs[key]
        test_passes = cost.evaluation_passes + (settings.epochs if settings.test_every_epoch else 0)
        row_count = settings.epochs * len(train) + FORWARD_COST_RATIO * test_passes * len(test)
        seconds += RUN_OVERHEAD_SECONDS + row_count * cost.seconds_per_row
        byte_count += cost.checkpoint_bytes
        if train.kind == "text":
            seconds += ENCODING_SECONDS_PER_CHARACTER * _count_characters(train, test)
            corpus_size = _count_characters(train, inputs.dataset.unlabelled)
            word2vec_seconds[id(inputs)] = WORD2VEC_SECONDS_PER_CHARACTER * corpus_size
    return seconds / process_count + sum(word2vec_seconds.values()), byte_count


def _count_characters(*splits: Split | None) -> int:
    return sum(sum(map(len, split.x)) for split in splits if split)


def _measure_cost(settings: Settings, train: Split, device: torch.device) -> NetworkCost:
    settings = resolve_model_settings(settings, train, device)
    is_text = train.kind == "text"
    shape = (settings.vocabulary, settings.dimensions) if is_text else train.x.shape[1:]
    task = create_task(range(len(set(train.labels.tolist()))))
    model = build_model(settings, shape, task).to(device)
    method = build_method(settings, model.network, get_model_spec(settings, model))
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(settings.batch_size, model.features.output_size, generator=generator)
    labels = torch.arange(len(inputs)) % model.network.output_size
    batch = Batch(inputs.to(device, settings.input_dtype), labels.to(device))
    min_seconds = math.inf
    for step in range(TIMED_STEPS):
        start_time = time.perf_counter()
        method.run_step(batch, Progress(step, TIMED_STEPS)).tolist()  # This waits for a GPU.
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    state = model.state_dict() | method.state_dict()
    return NetworkCost(
        seconds_per_row=min_seconds / len(inputs),
        checkpoint_bytes=sum(tensor.nbytes for tensor in state.values()),
        evaluation_passes=sum(map(model.network.count_passes, model.network.modes)),
    )
