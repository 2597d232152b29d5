"""Plain PyTorch baselines: each method in float32, with autograd and a stock optimizer.

A baseline takes its layer sizes from the fwdfwd network that it is compared with.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fwdfwd.methods import Settings
from fwdfwd.nn import Conv, Network, ReadoutNetwork, TwoPassNetwork

StepFunction = Callable[[Tensor, Tensor], None]
LossFunction = Callable[[Tensor, Tensor], Tensor]
Baseline = tuple[nn.Module, LossFunction]

PREDICTION_CHUNK_ROWS = 1000


def build_step(network: Network, settings: Settings) -> StepFunction | None:
    """Return a training step on (features, labels), or None if the method has no baseline."""
    if settings.method not in DENSE_BUILDERS:
        return None
    first_layer = network.layers[0]
    if isinstance(first_layer, Conv):
        module, compute_loss = _build_convolutional(network, settings.sharpness)
    else:
        sizes = [len(first_layer.weight), *settings.widths]
        with torch.device(first_layer.weight.device):
            module, compute_loss = DENSE_BUILDERS[settings.method](sizes, network.output_size)
    if settings.method == "two-pass":  # As in the fastest public code for the paper's network.
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9, weight_decay=3e-4)
    else:
        optimizer = torch.optim.AdamW(module.parameters())

    def run_step(inputs: Tensor, labels: Tensor) -> None:
        compute_loss(inputs, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _detach_and_normalise(inputs: Tensor) -> Tensor:
    return F.normalize(inputs.detach()) * inputs.shape[1] ** 0.5


def _build_linear_layers(sizes: list[int]) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(*shape) for shape in pairwise(sizes))


def _compute_activations(layers: nn.ModuleList, inputs: Tensor) -> list[Tensor]:
    activations = []
    for layer in layers:
        inputs = layer(_detach_and_normalise(inputs)).relu()
        activations.append(inputs)
    return activations


def _compute_threshold_loss(activations: Tensor) -> Tensor:
    """The first half of the rows of `activations` are positives, and the rest negatives."""
    positive, negative = (activations.square().sum(1) - activations.shape[1]).chunk(2)
    return -(F.logsigmoid(positive) + F.logsigmoid(-negative)).mean() / 2


def _encode_label_pair(labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return one-hot codes of `labels`, and of random incorrect labels."""
    incorrect = (labels + torch.randint_like(labels, 1, class_count)) % class_count
    return F.one_hot(labels, class_count).float(), F.one_hot(incorrect, class_count).float()


def _build_every_layer(sizes: list[int], class_count: int) -> Baseline:
    layers = _build_linear_layers(sizes)
    biases = nn.ParameterList(torch.randn(class_count, width) for width in sizes[1:])

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        total_loss = 0
        for layer, bias in zip(layers, biases, strict=True):
            preactivations = layer(_detach_and_normalise(inputs))
            goodness = (preactivations[:, None] + bias).relu().square().mean(2)
            total_loss += F.cross_entropy(16 * goodness, labels)
            inputs = (preactivations + bias.mean(0)).relu()
        return total_loss

    return nn.ModuleList([layers, biases]), compute_loss


def _build_two_pass(sizes: list[int], class_count: int) -> Baseline:
    layers = _build_linear_layers(sizes)
    readout = nn.Linear(sum(sizes[1:]), class_count)

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        inputs = inputs[:, class_count - sizes[0] :]
        codes = _encode_label_pair(labels, class_count)
        with torch.no_grad():
            neutral_inputs = F.pad(inputs, (class_count, 0), value=1 / class_count)
            neutral_activations = _compute_activations(layers, neutral_inputs)
        labelled_inputs = torch.vstack([torch.hstack([code, inputs]) for code in codes])
        logits = readout(torch.hstack(list(map(_detach_and_normalise, neutral_activations))))
        readout_loss = F.cross_entropy(logits, labels)
        activations = _compute_activations(layers, labelled_inputs)
        return readout_loss + sum(map(_compute_threshold_loss, activations))

    return nn.ModuleList([layers, readout]), compute_loss


def _build_unsupervised(sizes: list[int], class_count: int) -> Baseline:
    layers = _build_linear_layers(sizes)
    readout = nn.Linear(sum(sizes[1:]), class_count)

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        negatives = inputs.where(torch.rand_like(inputs) < 0.5, inputs.roll(1, 0))
        activations = _compute_activations(layers, torch.vstack([inputs, negatives]))
        features = [_detach_and_normalise(outputs[: len(inputs)]) for outputs in activations]
        readout_loss = F.cross_entropy(readout(torch.hstack(features)), labels)
        return readout_loss + sum(map(_compute_threshold_loss, activations))

    return nn.ModuleList([layers, readout]), compute_loss


def _build_recurrent(sizes: list[int], class_count: int) -> Baseline:
    bottom_up_layers = _build_linear_layers(sizes)
    top_down_layers = _build_linear_layers([class_count, *sizes[:0:-1]])[::-1]

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        inputs = inputs.repeat(2, 1)
        codes = torch.vstack(_encode_label_pair(labels, class_count))
        states = [inputs, *_compute_activations(bottom_up_layers, inputs), codes]
        total_loss = 0
        for _ in range(len(sizes)):
            updates = [
                F.relu(
                    bottom_up(_detach_and_normalise(below)) + top_down(_detach_and_normalise(above))
                )
                for bottom_up, top_down, below, above in zip(
                    bottom_up_layers, top_down_layers, states[:-2], states[2:], strict=True
                )
            ]
            total_loss += sum(map(_compute_threshold_loss, updates))
            states[1:-1] = [
                0.3 * state + 0.7 * update
                for state, update in zip(states[1:-1], updates, strict=True)
            ]
        return total_loss

    return nn.ModuleList([bottom_up_layers, top_down_layers]), compute_loss


def _build_backprop(sizes: list[int], class_count: int) -> Baseline:
    network = nn.Sequential()
    for layer in _build_linear_layers(sizes):
        network.extend([layer, nn.ReLU()])
    network.append(nn.Linear(sizes[-1], class_count))
    return network, lambda inputs, labels: F.cross_entropy(network(inputs), labels)


DENSE_BUILDERS = {
    "every-layer": _build_every_layer,
    "two-pass": _build_two_pass,
    "unsupervised": _build_unsupervised,
    "recurrent": _build_recurrent,
    "backprop": _build_backprop,
}


def _build_convolutional(network: Network, sharpness: float) -> Baseline:
    """Uses the channels-last memory format, which is faster."""
    layers = network.layers
    convolutions = nn.ModuleList(
        nn.Conv2d(layer.picture.channels, layer.width, 3, padding=1) for layer in layers
    )
    biases = nn.ParameterList(layer.label_bias.detach().clone() for layer in layers)
    convolutions.to(biases[0].device, memory_format=torch.channels_last)

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        planes = layers[0].picture.to_planes(inputs)
        total_loss = 0
        for layer, convolution, bias in zip(layers, convolutions, biases, strict=True):
            planes = convolution(F.group_norm(planes.detach(), 1))
            if layer.pooling > 1:
                planes = F.max_pool2d(planes, layer.pooling, ceil_mode=True)
            planes = planes.relu()
            summary = F.avg_pool2d(planes, layer.cell, ceil_mode=True).flatten(1)
            goodness = (summary[:, None] + bias).relu().square().mean(2)
            total_loss += F.cross_entropy(sharpness * goodness, labels)
        return total_loss

    return nn.ModuleList([convolutions, biases]), compute_loss


def build_fflib_step(network: TwoPassNetwork) -> StepFunction:
    """Return a step of the same layers in fflib 0.3.0, which trains no readout."""
    from fflib.nn.ff_linear import FFLinear
    from fflib.nn.ff_net import FFNet

    layers = [
        FFLinear(*layer.weight.shape, loss_threshold=1.0, lr=1e-3) for layer in network.layers
    ]
    fflib_network = FFNet(layers, "cpu")
    class_count = network.output_size

    def run_step(inputs: Tensor, labels: Tensor) -> None:
        codes = _encode_label_pair(labels, class_count)
        positives, negatives = (torch.hstack([code, inputs[:, class_count:]]) for code in codes)
        fflib_network.run_train_combined(positives, negatives)

    return run_step


@torch.no_grad()
def predict_indices(model: nn.Module, rows: Tensor, mode: str) -> Tensor:
    """Predict a dense model's class indices in float32. Goodness loops over the labels."""
    network = model.network
    predictions = []
    for inputs in map(model.features, rows.split(PREDICTION_CHUNK_ROWS)):
        if mode == "readout":
            scores = _compute_readout_scores(network, inputs)
        elif isinstance(network, TwoPassNetwork):
            scores = _compute_two_pass_scores(network, inputs)
        else:
            scores = _compute_every_layer_scores(network, inputs)
        predictions.append(scores.argmax(1))
    return torch.cat(predictions)


def _apply_trained_layers(network: Network, inputs: Tensor) -> list[Tensor]:
    activations = []
    for layer in network.layers:
        inputs = torch.addmm(layer.bias, layer.normalise(inputs), layer.weight).relu()
        activations.append(inputs)
    return activations


def _compute_readout_scores(network: Network, inputs: Tensor) -> Tensor:
    activations = _apply_trained_layers(network, network.embed(inputs))
    if isinstance(network, ReadoutNetwork):
        return network.apply_readout(activations)
    return network.readout(activations[-1])


def _compute_two_pass_scores(network: TwoPassNetwork, inputs: Tensor) -> Tensor:
    scores = []
    for label in range(network.output_size):
        labels = torch.full([len(inputs)], label, device=inputs.device)
        activations = _apply_trained_layers(network, network.embed(inputs, labels))
        scores.append(sum(outputs.square().mean(1) for outputs in activations))
    return torch.stack(scores, 1)


def _compute_every_layer_scores(network: Network, inputs: Tensor) -> Tensor:
    scores = 0
    for layer in network.layers:
        preactivations = layer.normalise(inputs) @ layer.weight
        goodness = [(preactivations + bias).relu().square().mean(1) for bias in layer.bias]
        scores += torch.stack(goodness, 1)
        inputs = (preactivations + layer.bias.mean(0)).relu()
    return scores
