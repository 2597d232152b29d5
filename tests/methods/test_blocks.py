"""`fwdfwd.train` with the user's own modules."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    copy_state,
    make_blobs,
    make_reviews,
    run_command,
    states_equal,
    train_until_step,
)
from scipy import sparse
from torch import nn

import fwdfwd
from fwdfwd import SettingsError
from fwdfwd.config.validation import resolve_settings, to_plain_value
from fwdfwd.nn import components
from fwdfwd.nn.heads import HEADS

pytestmark = [
    pytest.mark.usefixtures("empty_registry"),
    pytest.mark.filterwarnings("ignore:.*bfloat16"),
]


@pytest.fixture(autouse=True)
def _seed_global_rng():
    torch.manual_seed(0)


def train_blocks(data, blocks, **overrides):
    defaults = {"epochs": 4, "batch_size": 16, "learning_rate": 0.02, "precision": "float32"}
    return fwdfwd.train(data, blocks=blocks, device="cpu", **defaults | overrides)


def make_dense_blocks():
    return [
        nn.Sequential(nn.LazyLinear(16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)),
        nn.Sequential(nn.Linear(16, 16), nn.ReLU()),
    ]


def make_conv_blocks():
    return [
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.LazyLinear(16)),
    ]


def make_transformer_blocks():
    return [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]


def make_vectors():
    return make_blobs(90, (8,))


def make_pixels():
    x, y = make_blobs(90, (6, 5, 3))
    return (128 + 20 * x).clip(0, 255).astype(np.uint8), y


def make_token_ids():
    y = np.arange(90) % 3
    return 100 * y[:, None] + np.random.default_rng(0).integers(2, size=(90, 6)), y


def make_table():
    x, y = make_vectors()
    return pd.DataFrame(x).add_prefix("x").assign(plan=np.tile(["basic", "pro"], 45)), y


def make_sparse_matrix():
    x, y = make_vectors()
    return sparse.csr_array(x), y


# Each has a function that creates the data, one that creates the blocks, and any settings.
INPUT_CASES = {
    "uint8 images": (make_pixels, make_conv_blocks, {}),
    "float CHW": (lambda: make_blobs(90, (3, 6, 5)), make_conv_blocks, {}),
    "sequences": (lambda: make_blobs(90, (6, 8)), make_transformer_blocks, {}),
    "volumes": (lambda: make_blobs(90, (2, 3, 3, 3)), lambda: [nn.Conv3d(2, 16, 3)], {}),
    "token ids": (make_token_ids, lambda: [nn.Embedding(300, 8), *make_transformer_blocks()], {}),
    "table": (make_table, make_dense_blocks, {"epochs": 8}),
    "sparse": (make_sparse_matrix, make_dense_blocks, {}),
    "text": (make_reviews, make_dense_blocks, {"dimensions": 16, "word2vec_epochs": 60}),
}


@pytest.mark.parametrize("name", INPUT_CASES)
@pytest.mark.parametrize(
    "overrides",
    [{}, {"optimizer": "muon"}, {"optimizer": "sgd", "learning_rate": 0.2, "weight_decay": 0}],
    ids=["adam", "muon bfloat16", "sgd"],
)
def test_each_kind_of_input_is_learned_and_the_run_loads(name, overrides):
    make_data, make_blocks, settings = INPUT_CASES[name]
    x, y = make_data()
    precision = "bfloat16" if overrides.get("optimizer") == "muon" else "float32"
    run = train_blocks((x, y), make_blocks(), precision=precision, **settings | overrides)
    assert run.summary.test_error < 15
    components._custom.clear()
    loaded = fwdfwd.load(run.path, device="cpu", blocks=make_blocks())
    assert np.array_equal(loaded.scores(x), run.scores(x))
    assert len(loaded.transform(x)) == len(y)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_large_matrix_learns_in_bfloat16(optimizer):
    blocks = [nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256))]
    run = train_blocks(make_vectors(), blocks, optimizer=optimizer, precision="bfloat16")
    assert run.summary.test_error < 15
    assert not run.model.network.layers[0].block[2].weight.equal(blocks[0][2].weight)


def test_the_first_block_gets_scaled_channels_first_pixels_or_unchanged_floats():
    def get_first_inputs(x):
        run = train_blocks((x, y), [nn.Identity(), nn.Flatten()], epochs=1)
        return run.model.network.layers[0](run.model.features(torch.from_numpy(x)))

    pixels, y = make_pixels()
    expected = torch.from_numpy(pixels).permute(0, 3, 1, 2) / float(pixels.max())
    torch.testing.assert_close(get_first_inputs(pixels), expected, atol=0.02, rtol=0.05)
    floats = pixels.astype(np.float32)
    assert np.array_equal(get_first_inputs(floats), floats)


class Detached(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).detach()


class Quantised(nn.Linear):
    def forward(self, inputs):
        return (4 * super().forward(inputs)).long()


def convert_to_float(inputs):
    return inputs.float()


def apply_numpy_tanh(inputs):
    return np.tanh(inputs.numpy())


@pytest.mark.parametrize(
    "overrides", [{"precision": "bfloat16"}, {"optimizer": "muon"}, {"optimizer": "sgd"}], ids=str
)
def test_black_boxes_and_the_callers_modules_are_not_updated(overrides):
    frozen = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False)
    modules = [nn.Linear(8, 8), frozen, Detached(8, 8), Quantised(8, 8), nn.Linear(8, 8)]
    states = [copy_state(module) for module in modules]
    blocks = [modules[0], apply_numpy_tanh, *modules[1:4], convert_to_float, modules[4]]
    layers = train_blocks(make_vectors(), blocks, epochs=1, **overrides).model.network.layers
    trained = [layers[index].block for index in (0, 2, 3, 4, 6)]
    unchanged = list(map(states_equal, states, map(copy_state, trained)))
    assert unchanged == [False, True, True, True, False]
    assert all(map(states_equal, states, map(copy_state, modules)))


def test_in_place_blocks_give_the_same_run_and_leave_the_data_unchanged():
    x, y = make_blobs(90, (2, 4))
    original = x.copy()
    results = []
    for inplace in False, True:
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.ELU(0.5, inplace), nn.Linear(4, 4)) for _ in range(2)]
        run = train_blocks((x, y), blocks, epochs=2)
        results.append([copy_state(run.model), run.scores(x), run.transform(x)])
    torch.testing.assert_close(*results)
    assert np.array_equal(x, original)


@pytest.mark.parametrize("method", ["blocks", "backprop"])
def test_a_run_with_a_last_batch_of_one_row_resumes_exactly(method):
    data = make_blobs(33, (8,))
    blocks = make_dense_blocks()
    options = {"method": method, "test": make_blobs(9, (8,), seed=1), "validation": 0}
    expected = train_blocks(data, blocks, **options)
    directory = train_until_step(4, train_blocks, data, blocks, **options)
    components._custom.clear()
    resumed = fwdfwd.resume(directory, data=data, test=options["test"], blocks=blocks)
    assert states_equal(copy_state(resumed.model), copy_state(expected.model))


def test_a_function_creates_blocks_from_the_input_shape_and_the_seed():
    def create_blocks(input_shape):
        return [nn.Linear(input_shape[-1], 8), nn.ReLU()]

    runs = [train_blocks(make_vectors(), create_blocks, epochs=1, seed=seed) for seed in (0, 0, 1)]
    first, *others = (copy_state(run.model) for run in runs)
    assert [states_equal(first, other) for other in others] == [True, False]


def make_flat_head(example_output, class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(example_output[0].numel(), class_count))


@pytest.mark.parametrize("head", [*HEADS, make_flat_head])
def test_each_head_learns(head):
    run = train_blocks(make_pixels(), make_conv_blocks(), head=head, epochs=3)
    assert run.history[-1].losses[0] < run.history[0].losses[0]


def test_the_name_of_blocks_ignores_weights_modes_and_the_container():
    def get_name(blocks):
        return resolve_settings({"method": "blocks"}, {"blocks": blocks}).blocks

    containers = [list, tuple, iter, nn.ModuleList, lambda blocks: nn.Sequential(*blocks)]
    names = {get_name(container(make_transformer_blocks())) for container in containers}
    names.add(get_name([block.eval() for block in make_transformer_blocks()]))
    assert len(names) == 1
    assert get_name(make_transformer_blocks()[:1]) not in names


def test_a_sequential_of_another_setting_stays_one_module():
    activation = nn.Sequential(nn.ReLU(), nn.Tanh())
    name = resolve_settings({}, {"activation": activation}).activation
    assert name.startswith("Sequential-")
    assert components.find_component("activation", name) is activation


def test_the_values_of_a_sweep_stay_separate():
    values = {
        "activation": [nn.ReLU(), nn.PReLU()],
        "blocks": [make_dense_blocks(), make_conv_blocks(), make_transformer_blocks, "dense"],
    }
    assert [len(set(names)) for names in to_plain_value(values).values()] == [2, 4]


def test_a_run_loads_with_its_blocks_in_any_container_and_explains_their_absence():
    def make_blocks():
        return [nn.Linear(8, 8), nn.ReLU()]

    x, y = make_vectors()
    run = train_blocks((x, y), nn.Sequential(*make_blocks()), epochs=1)
    for options in [
        {"blocks": make_blocks()},
        {"blocks": nn.Sequential(*make_blocks()).eval()},
        {"parts": [nn.Sequential(*make_blocks())]},
        {"parts": [tuple(make_blocks())]},
    ]:
        components._custom.clear()
        loaded = fwdfwd.load(run.path, device="cpu", **options)
        assert np.array_equal(loaded.scores(x), run.scores(x))
    components._custom.clear()
    with pytest.raises(fwdfwd.FwdFwdError, match=r"blocks=.*--plugin"):
        fwdfwd.load(run.path)
    np.save("x.npy", x)
    source = "from torch import nn\nmodel = nn.Sequential(nn.Linear(8, 8), nn.ReLU())\n"
    Path("plugin.py").write_text(source)
    assert run_command("predict", run.path, "x.npy", "--plugin=plugin.py").exit_code == 0


@pytest.mark.parametrize(
    ("blocks", "overrides", "message"),
    [
        (nn.Linear(8, 8), {}, "blocks must be a list of modules"),
        ([nn.Linear(5, 5)], {}, r"Block 1 fails on an input of shape \(3, 8\)"),
        ([nn.GRU(8, 8)], {}, "must return one tensor, got tuple"),
        ([nn.Linear(8, 8)], {"widths": [8]}, "widths has no effect"),
        ([nn.Linear(8, 8)], {"learning_rate": [0.1, 0.1]}, "2 values for 1 layers"),
        ([nn.Linear(8, 8)], {"epochs": "auto"}, "cannot be auto"),
        ([nn.Linear(8, 8)], {"block_input": "images"}, "needs images"),
    ],
)
def test_invalid_blocks_and_settings_are_explained(blocks, overrides, message):
    with pytest.raises(SettingsError, match=message):
        train_blocks(make_vectors(), blocks, **overrides)
