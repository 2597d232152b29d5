"""What must hold on a GPU. These are skipped where there is none."""

import numpy as np
import pytest
import torch
from helpers import (
    METHOD_NAMES,
    copy_state,
    make_blobs,
    make_corpus,
    make_reviews,
    make_stripes,
    states_equal,
    train_language_model,
    train_until_step,
)
from input_factories import INPUT_FACTORIES
from safetensors.torch import load_file
from torch import nn

import fwdfwd
from fwdfwd.data import mapped
from fwdfwd.kernels.convolution import convolve
from fwdfwd.methods import Method, unsupervised
from fwdfwd.training.cuda_graph import GraphRunner
from fwdfwd.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make_conv_blocks():
    return [
        nn.Sequential(nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1))
        for size in (1, 16)
    ]


def make_transformer_blocks():
    return [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]


def make_channels_first_stripes(row_count=240, shape=(8, 8)):
    x, y = make_stripes(row_count, shape)
    return x[:, None], y


CASES = [
    (make_blobs(), {"method": "every-layer", "components": 6}),
    (make_blobs(), {"method": "every-layer", "activation": "gelu", "order": "layerwise"}),
    (make_blobs(), {"recipe": "augmented"}),
    (make_blobs(), {"recipe": "paper"}),
    (make_blobs(), {"recipe": "paper-sgd"}),
    (make_blobs(), {"recipe": "paper-adam", "threshold": 0.1, "readout_learning_rate": 0.01}),
    (make_blobs(), {"recipe": "hinton"}),
    (make_blobs(), {"recipe": "backprop", "dropout": 0.2}),
    (make_blobs(), {"recipe": "unsupervised", "negatives": "hybrid"}),
    (make_blobs(), {"recipe": "unsupervised", "negatives": "self-contrast"}),
    (make_blobs(), {"recipe": "recurrent"}),
    (make_stripes(), {"recipe": "conv"}),
    (make_stripes(), {"recipe": "conv", "method": "backprop"}),
    (make_blobs(), {"recipe": "blocks"}),
    (make_blobs(), {"recipe": "sequence"}),
    (make_channels_first_stripes(), {"blocks": make_conv_blocks}),
    (make_channels_first_stripes(), {"blocks": make_conv_blocks, "precision": "bfloat16"}),
    (make_channels_first_stripes(), {"blocks": make_conv_blocks, "method": "backprop"}),
    (make_blobs(shape=(6, 8)), {"blocks": make_transformer_blocks, "optimizer": "muon"}),
    (make_reviews(400), {}),
    (make_reviews(400), {"recipe": "backprop", "vectors": "learned"}),
    (make_reviews(400), {"recipe": "paper"}),
]
GRAPH_CASES = [
    *({"method": name} for name in METHOD_NAMES),
    {"order": "layerwise", "dropout": 0.2},
    {"adversarial": 0.2, "dropout": 0.2, "optimizer": "muon"},
    {"recipe": "conv"},
    {"recipe": "backprop", "dropout": 0.2},
    {"recipe": "hinton"},
    {"recipe": "paper", "order": "layerwise", "threshold_schedule": {"to": 2}},
    {"recipe": "unsupervised", "negatives": "hybrid", "order": "layerwise"},
]


def train(data, overrides, **options):
    settings = {"epochs": 30, "batch_size": 32, "device": "cuda"}
    if "blocks" not in overrides:
        settings["widths"] = [64, 64]
    return fwdfwd.train(data, **settings | overrides | options)


@pytest.mark.parametrize(("data", "overrides"), CASES)
def test_a_run_learns_on_the_gpu_and_scores_the_same_on_the_cpu(data, overrides):
    run = train(data, overrides)
    assert run.model.device.type == "cuda"
    assert run.summary.test_error < 5
    on_cpu = fwdfwd.load(run.path, device="cpu")
    for mode in run.model.network.modes:
        scores = [r.scores(data[0], inference=mode) for r in (run, on_cpu)]
        tolerance = 1e-2 if "blocks" in overrides else 1e-4  # A user's convolution may use TF32.
        assert np.allclose(*scores, rtol=1e-3, atol=tolerance)


@pytest.mark.parametrize(("data", "overrides"), CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(data, overrides):
    steps = []
    expected = train(data, overrides, epochs=4, on_step=steps.append)
    directory = train_until_step(len(steps) // 2, train, data, overrides, epochs=4)
    resumed = fwdfwd.resume(directory, data=data)
    assert states_equal(copy_state(resumed.model), copy_state(expected.model))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("overrides", GRAPH_CASES, ids=str)
def test_cuda_graphs_give_the_weights_of_eager_steps(overrides, precision, monkeypatch):
    """An epoch has three full batches and a partial one. An unsupervised run ends in a refit."""
    replay_count = 0
    replay = torch.cuda.CUDAGraph.replay

    def count_replay(graph):
        nonlocal replay_count
        replay_count += 1
        replay(graph)

    def train_and_read_checkpoint():
        splits = {"test": make_blobs(30, seed=1), "validation": 0}
        run = train(make_blobs(103), overrides, epochs=4, precision=precision, **splits)
        return load_file(run.path / "checkpoint.safetensors")

    monkeypatch.setattr(unsupervised, "MIN_REFIT_STEPS", 10)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    monkeypatch.setattr(Trainer, "use_cuda_graph", False)
    eager = train_and_read_checkpoint()
    assert replay_count == 0

    monkeypatch.setattr(Trainer, "use_cuda_graph", True)
    replayed = train_and_read_checkpoint()
    if overrides.get("method") == "blocks":  # A block may use the global generators.
        assert replay_count == 0
    else:
        assert replay_count >= 10  # Each phase's first full batch runs eagerly.

    # A graph rounds the schedules' factors to float32. These eager steps do the same.
    monkeypatch.setattr(GraphRunner, "run_step", lambda self, *args: self.method.run_step(*args))
    assert states_equal(replayed, train_and_read_checkpoint())
    if precision == "float32":
        for name in (name for name in eager if name.startswith("network.")):
            assert (replayed[name] - eager[name]).norm() <= 0.01 * eager[name].norm(), name


@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_the_estimator_learns_each_kind_of_input_on_the_gpu(kind):
    model = fwdfwd.FFClassifier(device="cuda", class_weight="balanced", random_state=0)
    x, y = INPUT_FACTORIES[kind](60, 1)
    assert model.fit(*INPUT_FACTORIES[kind](1200)).partial_fit(x, y).score(x, y) > 0.95
    assert model.predict_proba(x).shape == (60, len(model.classes_))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", ["every-layer", "backprop", "blocks"])
def test_seeded_convolutions_repeat_whatever_the_callers_cudnn_options(
    method, precision, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    data = make_channels_first_stripes(600, (28, 28))
    overrides = {"blocks": make_conv_blocks} if method == "blocks" else {"recipe": "conv"}
    overrides |= {"method": method, "precision": precision, "batch_size": 128}
    runs = [train(data, overrides, epochs=2) for _ in range(2)]
    assert states_equal(*(copy_state(run.model) for run in runs))
    assert torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("overrides", [{}, {"method": "backprop"}, {"head": "goodness"}], ids=str)
def test_a_language_model_learns_on_the_gpu_and_scores_the_same_on_the_cpu(overrides, precision):
    options = {"device": "cuda", "precision": precision, "epoch_tokens": 6000, "attention_span": 4}
    run = train_language_model(epochs=4, **options | overrides)
    on_cpu = fwdfwd.load(run.path, device="cpu")
    assert run.summary.test_loss < 1
    assert on_cpu.evaluate([make_corpus()]).loss == pytest.approx(run.summary.test_loss, rel=1e-3)
    assert run.generate_text("bra", length=2, temperature=0) == "bravo"


def test_a_float32_convolution_does_not_use_tf32():
    """TF32 would give a relative error near 3e-4."""
    images = torch.randn(64, 64, 16, 16)
    filters = torch.randn(64, 64, 3, 3)
    expected = convolve(images.double(), filters.double())
    actual = convolve(images.cuda(), filters.cuda()).cpu()
    assert (actual - expected).norm() / expected.norm() < 2e-5


@pytest.mark.parametrize(("data", "overrides"), CASES)
def test_a_step_has_no_host_synchronisation(data, overrides, monkeypatch):
    run_step = Method.run_step

    def run_checked_step(method, batch, progress):
        torch.cuda.set_sync_debug_mode("error" if progress.step else "default")
        try:
            return run_step(method, batch, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Method, "run_step", run_checked_step)
    assert train(data, overrides, epochs=1).summary.epochs == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_two_gpus_give_the_weights_of_one(recipe):
    runs = [
        train(make_blobs(), {"recipe": recipe, "epochs": 3}, processes=count) for count in (1, 2)
    ]
    assert states_equal(*(copy_state(run.model.cpu()) for run in runs))


def test_data_on_disk_reaches_the_gpu(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_BYTES", 1000)
    for name, array in zip("xy", make_blobs(), strict=True):
        np.save(name, array)
    assert train("x.npy", {"class_weight": "balanced"}).summary.test_error < 5


def test_early_exit_and_a_black_box_work_on_the_gpu():
    x, y = make_blobs(3000)
    run = train((x, y), {"between": fwdfwd.nn.in_numpy(np.sqrt), "epochs": 3})
    assert (run.predict(x, early_exit=True) == y).mean() > 0.95


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_local_sequential_learns_under_autocast_and_takes_one_row(dtype):
    torch.manual_seed(0)
    x, y = (torch.from_numpy(array).cuda() for array in make_channels_first_stripes(60))
    first, second = (block.cuda() for block in make_conv_blocks())
    blocks = first, fwdfwd.nn.in_numpy(np.tanh), second
    model = fwdfwd.nn.LocalSequential(*blocks, num_classes=3, example_input=x)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cuda", 256.0)
    history = []
    for row_count in [60] * 30 + [1]:
        with torch.autocast("cuda", dtype):
            history.append(model.accumulate_gradients(x[:row_count], y[:row_count], scaler))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert history[-2][-1] < 0.5 * history[0][-1]
    assert history[-1].isfinite().all()


def test_an_embedding_learns_what_it_would_on_the_cpu():
    options = {"batch_size": 400, "epochs": 5}  # Devices shuffle differently.
    runs = [train(make_reviews(400), options, device=device) for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (run.model.network.layers[0].weight.cpu() for run in runs)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-2, atol=1e-3)
