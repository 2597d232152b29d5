"""`LocalSequential` in a hand-written training loop."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import copy_state, states_equal
from torch import nn
from torch.testing import assert_close

from fwdfwd import SettingsError
from fwdfwd.nn import LocalSequential, in_numpy
from fwdfwd.nn.heads import HEADS

CLASS_COUNT = 3


@pytest.fixture(autouse=True)
def _seed_global_rng():
    torch.manual_seed(0)


class Apply(nn.Module):
    """Applies `function` to the output of `module`."""

    def __init__(self, function, module=None):
        super().__init__()
        self.function = function
        self.module = module or nn.Identity()

    def forward(self, inputs):
        return self.function(self.module(inputs))


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Linear(channels, channels)

    def forward(self, images):
        return images * self.gate(images.mean((2, 3))).sigmoid()[..., None, None]


def swap_axes(inputs):
    return inputs.transpose(1, 2)


def select_first(values):
    return values[0]


def make_dense_block(input_size=8, width=8):
    return nn.Sequential(
        nn.Linear(input_size, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)
    )


def make_conv_blocks(dimension_count):
    convolution = getattr(nn, f"Conv{dimension_count}d")
    norm = getattr(nn, f"BatchNorm{dimension_count}d")
    return [
        nn.Sequential(convolution(channels, 8, 3, padding=1), norm(8), nn.ReLU(), nn.Dropout(0.1))
        for channels in (2, 8, 8)
    ]


def make_transformer_block():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


# Each has a function that creates its blocks, and the shape of a row.
ARCHITECTURES = {
    "dense": (lambda: [make_dense_block() for _ in range(3)], (8,)),
    "conv1d": (lambda: make_conv_blocks(1), (2, 9)),
    "conv2d": (lambda: make_conv_blocks(2), (2, 6, 5)),
    "conv3d": (lambda: make_conv_blocks(3), (2, 5, 5, 5)),
    "transformer": (lambda: [make_transformer_block() for _ in range(3)], (6, 8)),
    "embedding": (lambda: [nn.Embedding(12, 8), make_transformer_block(), nn.Linear(8, 8)], (6,)),
    "mixed ranks": (
        lambda: [nn.Conv2d(2, 4, 3), nn.Flatten(2), nn.Unflatten(2, (1, 1, 3, 4)), nn.Flatten()],
        (2, 6, 5),
    ),
}
parametrize_architectures = pytest.mark.parametrize("architecture", ARCHITECTURES)


def make_data(architecture="dense", row_count=12):
    y = torch.arange(row_count) % CLASS_COUNT
    shape = ARCHITECTURES[architecture][1]
    if architecture == "embedding":
        return 4 * y[:, None] + torch.randint(4, (row_count, *shape)), y
    centres = 2 * torch.randn(CLASS_COUNT, *shape, generator=torch.Generator().manual_seed(1))
    return centres[y] + 0.2 * torch.randn(row_count, *shape), y


def wrap(*blocks, example=None, **options):
    example = torch.randn(4, 8) if example is None else example
    return LocalSequential(*blocks, num_classes=CLASS_COUNT, example_input=example, **options)


def make_model(architecture="dense", **options):
    blocks = ARCHITECTURES[architecture][0]()
    return wrap(*blocks, example=make_data(architecture)[0], **options)


def train_model(model, x, y, step_count=3, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    history = []
    for _ in range(step_count):
        with torch.autocast("cpu", enabled=autocast):
            history.append(model.accumulate_gradients(x, y))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(history)


def get_gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def get_layers_with_gradients(model):
    return {int(name.split(".")[1]) for name in get_gradients(model)}


def make_flat_head(example_output, class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(example_output[0].numel(), class_count))


@parametrize_architectures
@pytest.mark.parametrize("autocast", [False, True])
def test_the_documented_loop_learns(architecture, autocast):
    model = make_model(architecture)
    x, y = make_data(architecture)
    losses = train_model(model, x, y, step_count=15, autocast=autocast)
    assert losses.shape == (15, len(model.layers))
    assert not losses.requires_grad
    assert losses[-1, -1] < 0.6 * losses[0, -1]
    assert (losses[-1] < losses[0]).all()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        assert model.eval()(x).shape == (12, CLASS_COUNT)


@parametrize_architectures
def test_gradients_equal_a_per_block_reference_and_accumulate(architecture):
    model = make_model(architecture)
    reference = copy.deepcopy(model)
    for seed in 1, 2:
        x, y = make_data(architecture)
        torch.manual_seed(seed)
        losses = model.accumulate_gradients(x, y)
        torch.manual_seed(seed)
        for layer, loss in zip(reference.layers, losses, strict=True):
            x = layer.block(x.detach())
            expected_loss = F.cross_entropy(layer.head(x), y)
            expected_loss.backward()
            assert_close(loss, expected_loss)
        assert len(get_gradients(model)) == len(list(model.parameters()))
        assert_close(get_gradients(model), get_gradients(reference))
        assert_close(model.state_dict(), reference.state_dict())


def test_each_block_runs_once_after_the_previous_graph_is_freed():
    model = make_model()
    saved_references = []
    events = []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved_references.append(weakref.ref(self))

    def record_call(block, arguments):
        live_count = sum(reference() is not None for reference in saved_references)
        events.append((block, live_count, arguments[0].requires_grad))

    for layer in model.layers:
        layer.block.register_forward_pre_hook(record_call)
    # The first block's graph is not part of any backward pass, and must be freed too.
    model.layers[0].head = nn.Sequential(Apply(torch.detach), nn.Linear(8, CLASS_COUNT))
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        model.accumulate_gradients(*make_data())
    assert saved_references
    assert events == [(layer.block, 0, False) for layer in model.layers]


@parametrize_architectures
def test_construction_with_one_row_changes_no_state_or_mode(architecture):
    blocks = nn.ModuleList(ARCHITECTURES[architecture][0]())
    list(blocks.modules())[-1].eval()
    state = copy_state(blocks)
    modes = [module.training for module in blocks.modules()]
    x, y = make_data(architecture)
    model = wrap(*blocks, example=x[:1])
    assert states_equal(state, copy_state(blocks))
    assert modes == [module.training for module in blocks.modules()]
    assert [layer.block for layer in model.layers] == list(blocks)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.accumulate_gradients(x, y).isfinite().all()


def test_construction_does_not_call_an_overridden_train_method():
    class MergesInEval(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    assert not wrap(MergesInEval(8, 8)).layers[0].block.is_merged


def test_a_model_that_is_constructed_under_autocast_gets_float32_heads_and_all_gradients():
    with torch.autocast("cpu"):
        model = make_model()
        model.accumulate_gradients(*make_data())
    gradient_dtypes = [gradient.dtype for gradient in get_gradients(model).values()]
    assert gradient_dtypes == [torch.float32] * len(list(model.parameters()))


@pytest.mark.parametrize(("voters", "expected"), [(None, {2}), ([1], {0}), ([1, 3], {0, 2})])
def test_no_gradient_crosses_blocks_through_the_scores(voters, expected):
    model = make_model()
    model(make_data()[0], voters=voters).square().sum().backward()
    assert get_layers_with_gradients(model) == expected


def compute_magnitudes(inputs):
    return np.sqrt(np.abs(inputs.numpy()))


BLACK_BOXES = {
    "no parameters": nn.Tanh,
    "function": lambda: torch.tanh,
    "frozen": lambda: make_dense_block().requires_grad_(False),
    "numpy function": lambda: compute_magnitudes,
    "numpy module": lambda: Apply(compute_magnitudes),
    "in_numpy": lambda: in_numpy(np.tanh),
    "integers": lambda: Apply(lambda outputs: (4 * outputs).long(), nn.Linear(8, 8)),
    "booleans": lambda: Apply(lambda outputs: outputs > 0, nn.Linear(8, 8)),
    "detached": lambda: Apply(torch.detach, nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", BLACK_BOXES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_black_box_is_not_updated_and_its_neighbours_are(name, autocast):
    last_block = nn.Sequential(Apply(torch.Tensor.float), nn.Linear(8, 8))
    model = wrap(nn.Linear(8, 8), BLACK_BOXES[name](), last_block)
    before = copy_state(model)
    train_model(model, *make_data(), autocast=autocast)
    changed = {
        ".".join(key.split(".")[1:3])
        for key, tensor in model.state_dict().items()
        if not tensor.equal(before[key])
    }
    assert changed == {"0.block", "0.head", "1.head", "2.block", "2.head"}
    assert all(module.training for module in model.modules())


def test_a_block_that_is_frozen_after_construction_keeps_its_statistics_with_one_row():
    model = make_model("conv2d")
    block = model.layers[1].block.requires_grad_(False)
    state = copy_state(block)
    train_model(model, *make_data("conv2d", row_count=1))
    assert states_equal(state, copy_state(block))


def test_integer_outputs_can_index_an_embedding_and_a_scalar_output_has_a_head():
    model = wrap(lambda x: x.argmax(1), nn.Embedding(8, 8)).double()
    x, y = make_data()
    assert train_model(model, x.double(), y).isfinite().all()


def test_in_place_operations_give_the_same_results_and_leave_the_inputs_unchanged():
    def make_variant(inplace):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.ELU(0.5, inplace), nn.Linear(8, 8), nn.Tanh()) for _ in range(3)]
        heads = [nn.Sequential(nn.ReLU(inplace), nn.Linear(8, CLASS_COUNT)) for _ in blocks]
        return wrap(*blocks, example=x, head=heads, voters="all")

    x, y = make_data()
    original = x.clone()
    results = []
    for inplace in False, True:
        model = make_variant(inplace)
        losses = model.accumulate_gradients(x, y)
        scores = model(x)
        scores.square().sum().backward()
        with torch.no_grad():
            outputs = model.activities(x), model.compute_layer_scores(x)
        results.append([losses, scores, get_gradients(model), outputs])
    assert_close(*results)
    assert x.equal(original)


def test_lazy_blocks_and_heads_are_initialised_at_construction():
    x, y = make_data("conv2d")
    model = wrap(
        nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()),
        nn.Sequential(nn.Flatten(), nn.LazyLinear(8)),
        example=x[:1],
        head=[nn.Sequential(nn.Flatten(), nn.LazyLinear(CLASS_COUNT)), "linear"],
    )
    assert not any(map(nn.parameter.is_lazy, model.parameters()))
    assert model.layers[0].block[1].num_batches_tracked == 0
    losses = train_model(model, x, y)
    assert (losses[-1] < losses[0]).all()


def make_gru_block():
    return nn.Sequential(Apply(swap_axes), Apply(select_first, nn.GRU(8, 5, batch_first=True)))


def make_patch_block():
    return nn.Sequential(nn.Conv2d(2, 8, 2, 2), nn.Flatten(2), Apply(swap_axes))


# Each has blocks, the example's row shape and another. Some sides equal the number of channels.
VARIABLE_SIZES = {
    "conv1d": (lambda: make_conv_blocks(1), (2, 8), (2, 3)),
    "conv2d": (lambda: make_conv_blocks(2), (2, 8, 8), (2, 3, 11)),
    "transformer": (lambda: [make_transformer_block(), nn.GELU()], (8, 8), (3, 8)),
    "patches": (lambda: [make_patch_block(), make_transformer_block()], (2, 6, 6), (2, 4, 8)),
    "conv1d to tokens": (lambda: [nn.Conv1d(2, 8, 3), swap_axes, nn.Linear(8, 4)], (2, 9), (2, 5)),
    "conv1d to gru": (lambda: [nn.Conv1d(2, 8, 3), make_gru_block()], (2, 9), (2, 5)),
    "tokens to conv1d": (lambda: [Apply(swap_axes, nn.Linear(2, 8))], (6, 2), (9, 2)),
    "pooling first": (lambda: [nn.AvgPool1d(2), nn.Conv1d(2, 8, 3)], (2, 12), (2, 8)),
    "transposed conv": (lambda: [nn.ConvTranspose1d(2, 8, 3)], (2, 9), (2, 5)),
    "channels last": (lambda: [nn.Linear(2, 8), nn.ReLU()], (8, 8, 2), (5, 6, 2)),
    "squeeze-excite": (
        lambda: [nn.Sequential(nn.Conv2d(2, 8, 1), SqueezeExcite(8))],
        (2, 8, 8),
        (2, 5, 6),
    ),
}


@pytest.mark.parametrize("name", VARIABLE_SIZES)
@pytest.mark.parametrize("head", HEADS)
def test_the_sequence_length_and_the_image_size_can_vary(name, head):
    make_blocks, example_shape, other_shape = VARIABLE_SIZES[name]
    blocks = make_blocks()
    model = wrap(*blocks, example=torch.randn(2, *example_shape), head=[head] * len(blocks))
    x = torch.randn(3, *other_shape)
    assert model.accumulate_gradients(x, torch.arange(3)).isfinite().all()
    assert model(x).shape == (3, CLASS_COUNT)


@pytest.mark.parametrize("architecture", ["dense", "conv2d", "transformer"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_model_can_have_another_dtype_from_the_start_or_by_conversion(architecture, dtype):
    x, y = make_data(architecture)
    x = x.to(dtype)
    first, *rest = (block.to(dtype) for block in ARCHITECTURES[architecture][0]())
    constructed = wrap(first, in_numpy(np.tanh), *rest, example=x)
    for model in constructed, make_model(architecture).to(dtype):
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}
        losses = train_model(model, x, y, step_count=4)
        assert losses[-1].sum() < losses[0].sum()
        assert model(x).dtype == dtype


@parametrize_architectures
def test_copies_predict_and_train_as_the_original(architecture):
    model = make_model(architecture)
    x, y = make_data(architecture)
    train_model(model, x, y, step_count=1)
    loaded = make_model(architecture)
    loaded.load_state_dict(model.state_dict())
    results = []
    for variant in model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.manual_seed(0)
        results.append([train_model(variant, x, y, step_count=1), variant.eval()(x)])
    assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_to_moves_every_tensor():
    model = make_model("conv2d").to("meta")
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert model(make_data("conv2d")[0].to("meta")).shape == (12, CLASS_COUNT)


@parametrize_architectures
@pytest.mark.parametrize("head", HEADS)
def test_a_batch_of_one_row_trains_every_parameter(architecture, head):
    model = make_model(architecture, head=head)
    assert model.accumulate_gradients(*make_data(architecture, row_count=1)).isfinite().all()
    assert len(get_gradients(model)) == len(list(model.parameters()))
    assert all(module.training for module in model.modules())


def test_one_row_uses_running_statistics_only_where_it_has_no_variance():
    norms = nn.BatchNorm2d(2), nn.BatchNorm1d(60), nn.BatchNorm1d(60).eval()
    x, y = make_data("conv2d")
    model = wrap(norms[0], nn.Flatten(), *norms[1:], example=x)
    model.accumulate_gradients(x[:1], y[:1])
    assert [int(norm.num_batches_tracked) for norm in norms] == [1, 0, 0]
    model.accumulate_gradients(x, y)
    assert [int(norm.num_batches_tracked) for norm in norms] == [2, 1, 0]


def test_heads_can_be_names_functions_or_modules_and_can_be_replaced():
    x, y = make_data("conv2d")
    module = make_flat_head(torch.empty(1, 8, 6, 5), CLASS_COUNT)
    model = make_model("conv2d", head=["mlp", make_flat_head, module])
    assert model.layers[2].head is module
    assert model.layers[1].head[1].in_features == 240
    assert make_model("conv2d", head=make_flat_head).layers[0].head[1].in_features == 240

    replacement = copy.deepcopy(module)
    nn.init.zeros_(replacement[1].weight)
    model.layers[2].head = replacement
    assert_close(model(x), replacement[1].bias.expand(12, -1))
    train_model(model, x, y)
    assert replacement[1].weight.any()


def test_a_custom_loss_and_a_gradient_scaler_apply_to_every_block():
    model = make_model(loss=F.mse_loss).eval()
    x, y = make_data()
    targets = F.one_hot(y).float()
    losses = model.accumulate_gradients(x, targets)
    assert_close(losses[-1], F.mse_loss(model(x), targets))
    expected = {name: 4 * gradient for name, gradient in get_gradients(model).items()}
    model.zero_grad()
    assert_close(model.accumulate_gradients(x, targets, torch.amp.GradScaler("cpu", 4.0)), losses)
    assert_close(get_gradients(model), expected)


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        ([], {}, "At least one block"),
        ([[nn.ReLU()]], {}, "Block 1 must be an nn.Module or a function, got list"),
        ([nn.ReLU(), nn.GRU(8, 8)], {}, "Block 2 .* must return one tensor, got tuple"),
        ([nn.ReLU(), nn.Linear(5, 5)], {}, r"Block 2 fails on an input of shape \(4, 8\)"),
        ([nn.Flatten(0)], {}, r"keep the 4 rows on the first axis, got .* \(32,\)"),
        ([lambda x: x.mean(0, True)], {"example": torch.ones(1, 8)}, "rows on the first axis"),
        ([nn.ReLU()], {"example": torch.ones(0, 8)}, r"at least one row, got shape \(0, 8\)"),
        ([nn.ReLU()], {"example": np.ones((4, 8))}, "must be a Tensor, got ndarray"),
        ([nn.ReLU()] * 2, {"head": "unknown"}, "head must be .* got 'unknown'"),
        ([nn.ReLU()] * 2, {"head": ["linear"]}, "1 heads for 2 blocks"),
        ([nn.ReLU()] * 2, {"head": nn.Linear(8, 3)}, "shared between blocks"),
        ([nn.ReLU()] * 2, {"head": lambda example, count: None}, "must return an nn.Module"),
        ([nn.ReLU()], {"head": [nn.Linear(8, 4)]}, r"scores of shape \(4, 3\) .* got \(4, 4\)"),
        ([nn.ReLU()], {"head": [nn.Linear(5, 3)]}, r"A head fails on an input of shape \(4, 8\)"),
        ([nn.ReLU()], {"head": [nn.GRU(8, 3)]}, "A head must return scores .* got tuple"),
        ([nn.ReLU()], {"voters": [2]}, "from 1 to 1"),
    ],
)
def test_invalid_arguments_are_explained(blocks, options, message):
    with pytest.raises(SettingsError, match=message):
        wrap(*blocks, **options)


def test_an_invalid_replacement_head_or_loss_is_explained():
    model = make_model(loss=nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(SettingsError, match=r"loss must return a scalar, got shape \(12,\)"):
        model.accumulate_gradients(*make_data())
    model.layers[0].head = nn.Linear(8, 4)
    with pytest.raises(SettingsError, match=r"scores of shape \(12, 3\) .* got \(12, 4\)"):
        model.accumulate_gradients(*make_data())
