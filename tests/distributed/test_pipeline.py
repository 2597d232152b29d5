"""A pipelined run equals a single-process run. Followers here are threads, which start faster."""

import contextlib
import itertools
import threading

import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist
from helpers import (
    LOCAL_METHOD_CASES,
    make_blobs,
    make_reviews,
    run_command,
    train_small,
    train_text,
)
from hypothesis import given
from hypothesis import strategies as st
from pipeline_helpers import assert_runs_identical
from torch import nn

import fwdfwd
from fwdfwd import DivergenceError, SettingsError
from fwdfwd.distributed import follower, pipeline
from fwdfwd.distributed.link import Link
from fwdfwd.distributed.partition import partition_layers
from fwdfwd.distributed.stage import Stage
from fwdfwd.errors import LinkError

DEEP_SETTINGS = {"widths": [32, 24, 32, 16], "epochs": 2}
CASES = {name: values for name, values in LOCAL_METHOD_CASES.items() if name != "recurrent"} | {
    "adversarial dropout": {"adversarial": 0.3, "dropout": 0.2, "class_weight": "balanced"},
    "autograd": {"activation": "gelu", "optimizer": "muon"},
    "peers": {"method": "two-pass", "peer_normalisation": 0.1, "readout_layers": [1, 3]},
    "goodness inference": {"recipe": "paper", "validation": 0.1, "inference": "goodness"},
    "layerwise": {"order": "layerwise"},
    "layerwise two-pass": {"method": "two-pass", "order": "layerwise"},
    "bfloat16": {"recipe": "paper", "precision": "bfloat16", "widths": [260, 260, 260]},
}


@pytest.fixture
def follower_stages(monkeypatch, short_readout):
    """Run followers as threads, and return a list that collects their stages."""
    stages = []
    barriers = []
    global_rng_lock = threading.Lock()  # Custom blocks draw their weights from the global RNG.

    def create_stage(link, plan, device):
        try:
            with global_rng_lock:
                stage = Stage(link, plan, device)
        finally:
            barriers[-1].wait(timeout=60)  # Training reseeds the global RNG too.
        if link.rank:
            stages.append(stage)
        return stage

    def run_follower(store, rank, process_count):
        link = Link(store, rank, process_count, is_local=True)
        with contextlib.closing(link), contextlib.suppress(LinkError, SettingsError):
            follower.serve_jobs(link, 0)

    @contextlib.contextmanager
    def open_threaded_pipeline(process_count):
        store = dist.HashStore()
        barriers.append(threading.Barrier(process_count))
        with contextlib.ExitStack() as stack:
            for rank in range(1, process_count):
                thread = threading.Thread(target=run_follower, args=(store, rank, process_count))
                thread.start()
                stack.callback(thread.join)
            link = stack.enter_context(contextlib.closing(Link(store, 0, process_count, True)))
            strategy = pipeline.Pipeline(process_count, link)
            yield strategy
            strategy.stop_followers()

    monkeypatch.setattr(pipeline, "open_pipeline", open_threaded_pipeline)
    monkeypatch.setattr(pipeline, "Stage", create_stage)
    monkeypatch.setattr(follower, "Stage", create_stage)
    return stages


def train_blocks(blocks, **settings):
    return fwdfwd.train(make_blobs(100, (8,)), blocks=blocks, epochs=2, device="cpu", **settings)


@pytest.mark.filterwarnings("ignore:.*bfloat16")
@pytest.mark.parametrize("name", CASES)
def test_three_stages_match_one_process(name, follower_stages):
    data = make_blobs(120)
    expected = train_small(data, **DEEP_SETTINGS | CASES[name])
    actual = train_small(data, **DEEP_SETTINGS | CASES[name], processes=3)
    assert_runs_identical(actual, expected)
    rows, _ = make_blobs(9, seed=1)
    assert np.allclose(actual.predict_proba(rows), expected.predict_proba(rows))


def test_a_regression_that_stops_early_matches_one_process(follower_stages):
    rows, _ = make_blobs(120, shape=(3,))
    data = rows, rows[:, 0] * rows[:, 1]
    expected = train_small(data, epochs=4)
    actual = train_small(data, epochs=4, processes=2)
    assert_runs_identical(actual, expected)
    assert np.array_equal(
        actual.predict_interval(rows, 0.5).low, expected.predict_interval(rows, 0.5).low
    )


def test_text_tables_and_unlabelled_rows_match_one_process(follower_stages):
    rows, labels = make_blobs(120, shape=(3,))
    table = pd.DataFrame(rows, columns=list("abc")).assign(kind=np.array(list("pq"))[labels % 2])
    for train, data, settings in [
        (train_text, make_reviews(), {"widths": [8, 8], "epochs": 2}),
        (train_small, (table, labels), {}),
        (train_small, rows, {"recipe": "unsupervised"}),
    ]:
        assert_runs_identical(train(data, **settings, processes=2), train(data, **settings))


def test_parameters_that_are_tied_within_a_block_match_one_process(follower_stages):
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(2)]
    for block in blocks:
        block[2].weight = block[0].weight
    assert_runs_identical(train_blocks(blocks, processes=2), train_blocks(blocks))


def test_a_layer_without_parameters_matches_one_process(follower_stages):
    def make_head(example_output, class_count):
        width = example_output.shape[1]
        return nn.Identity() if width == class_count else nn.Linear(width, class_count)

    blocks = [nn.Linear(8, 3), nn.ReLU(), nn.Linear(3, 2), nn.Linear(2, 3), nn.ReLU()]
    blocks.append(nn.Linear(3, 2))
    actual = train_blocks(blocks, head=make_head, processes=2)
    assert 4 in follower_stages[0].span
    assert_runs_identical(actual, train_blocks(blocks, head=make_head))


@pytest.mark.parametrize("shares_module", [False, True])
def test_parameters_that_stages_would_share_are_rejected(shares_module, follower_stages):
    first_block = nn.Linear(8, 8)
    second_block = first_block if shares_module else nn.Linear(8, 8)
    second_block.weight = first_block.weight
    with pytest.raises(SettingsError, match="Layers 1 and 2 share a parameter"):
        train_blocks([first_block, second_block], processes=2)


def test_more_processes_than_blocks_are_rejected(follower_stages):
    with pytest.raises(SettingsError, match="2 processes needs a layer, but the network has 1"):
        train_blocks([nn.Linear(8, 8)], processes=2)


def test_a_stage_allocates_only_its_own_layers(follower_stages):
    train_small(make_blobs(shape=(8, 8)), recipe="paper", widths=[64] * 6, processes=3)
    middle, last = sorted(follower_stages, key=lambda stage: stage.link.rank)
    for stage, expected in (middle, {"2", "3"}), (last, {"4", "5", "readout"}):
        names = [name for name, tensor in stage.method.state_dict().items() if not tensor.is_meta]
        owners = {"readout" if "readout" in name else name.split(".")[-2] for name in names}
        assert owners == expected
        assert any("mean_0" in name for name in names)


@pytest.mark.parametrize(("initial_count", "resumed_count"), [(1, 4), (3, 1), (3, 2)])
def test_a_run_resumes_with_any_process_count(initial_count, resumed_count, follower_stages):
    def raise_interrupt(progress):
        if progress.step == progress.steps * 3 // 4:
            raise KeyboardInterrupt

    data = make_blobs(120)
    settings = DEEP_SETTINGS | CASES["peers"]
    with pytest.raises(KeyboardInterrupt):
        train_small(data, **settings, processes=initial_count, out="run", on_step=raise_interrupt)
    with pytest.warns(UserWarning, match="1 of 2 epochs"):
        fwdfwd.load("run")
    resumed = fwdfwd.resume("run", data=data, processes=resumed_count)
    assert_runs_identical(resumed, train_small(data, **settings))


def test_divergence_in_a_later_stage_is_detected(follower_stages):
    with pytest.raises(DivergenceError):
        train_small(widths=[8] * 3, learning_rate=[1e-3, 1e9, 1e-3], weight_decay=0, processes=3)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"recipe": "backprop"}, "gradient comes from the last layer"),
        ({"recipe": "recurrent"}, "input from the one above"),
        ({"recipe": "hinton"}, "negatives=hard uses the readout"),
        ({"recipe": "paper", "negatives": lambda labels, logits: labels}, "uses the readout"),
        ({"widths": [8]}, "2 processes needs a layer, but the network has 1"),
        ({"blocks": [nn.Linear(4, 4)], "method": "backprop"}, "gradient comes from the last layer"),
    ],
)
def test_unsupported_settings_are_rejected(settings, reason, follower_stages, tmp_path):
    with pytest.raises(SettingsError, match=reason):
        fwdfwd.train(make_blobs(), **settings, device="cpu", processes=2, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("process_count", [0, -1, 65])
def test_an_invalid_process_count_is_rejected(process_count):
    result = run_command("train", f"--processes={process_count}")
    assert result.exit_code == 2
    assert "processes" in result.stderr


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.data())
def test_the_partition_minimises_the_largest_span_cost(costs, data):
    span_count = data.draw(st.integers(1, len(costs)))
    spans = partition_layers(costs, span_count)
    assert len(spans) == span_count
    assert all(spans)
    assert [index for span in spans for index in span] == list(range(len(costs)))
    assert max(sum(costs[span.start : span.stop]) for span in spans) == min(
        max(sum(costs[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(costs)]))
        for cuts in itertools.combinations(range(1, len(costs)), span_count - 1)
    )
