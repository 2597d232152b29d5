"""Figures for runs on images: samples, mistakes and receptive fields."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.data.dataset import Array
from fwdfwd.data.readers.sources import Source
from fwdfwd.nn import Conv
from fwdfwd.reports.inspection import (
    Inspection,
    NotApplicable,
    Subject,
    get_first_dense_layer,
    get_label_input_mask,
)
from fwdfwd.reports.style import (
    DIVERGING_COLORMAP,
    FIGURE_WIDTH,
    RED,
    create_figure,
    escape_label,
    use_report_style,
)
from fwdfwd.reports.terminology import get_score_name

MAX_SAMPLES = 4
MAX_MISTAKES = 12
MAX_FIELDS = 32


@use_report_style
def samples(run: Subject, data: Source = None) -> Figure:
    """Show images with their true label and with a wrong one, and the layers' mean score for each.

    A label that overlays the first pixels is drawn there, in a box.
    """
    inspection = Inspection.from_subject(run, data)
    run = inspection.run
    shape = inspection.image_shape
    probe = inspection.probe
    positive, negative = inspection.get_label_scores()
    # With principal components, the labelled inputs are not pixels.
    overlaid = None if run.settings.components else probe.labelled_inputs
    indices = probe.select_examples(MAX_SAMPLES)
    groups = [("positive", probe.true_labels, positive), ("negative", probe.wrong_labels, negative)]
    images: list[Array] = []
    captions = []
    for group_index, (name, labels, scores) in enumerate(groups):
        if overlaid is None:
            images.extend(probe.rows.x[indices])
        else:
            images.extend(overlaid[group_index, indices].cpu().numpy())
        captions += [
            f"{name}: {escape_label(run.classes[labels[index]], 7)}\n"
            f"{get_score_name(run.settings)} {scores[:, index].mean():.2f}"
            for index in indices
        ]
    figure = _plot_image_grid(images, captions, shape, len(indices))
    if overlaid is not None and len(shape) == 2:
        label_size = len(run.model.network.get_label_inputs())
        size = min(label_size, shape[1]), math.ceil(label_size / shape[1])
        for axes in figure.axes:
            axes.add_patch(Rectangle((-0.5, -0.5), *size, fill=False, color=RED, clip_on=False))
    return figure


@use_report_style
def mistakes(run: Subject, data: Source = None) -> Figure:
    """Show the misclassified test images whose true class got the lowest probability."""
    inspection = Inspection.from_subject(run, data)
    shape = inspection.image_shape
    worst = inspection.find_mistakes(MAX_MISTAKES)
    if not worst:
        raise NotApplicable("There are no mistakes.")
    captions = [
        f"true: {escape_label(mistake.true_class, 9)}\n"
        f"pred.: {escape_label(mistake.predicted_class, 9)}\n({mistake.probability:.0%})"
        for mistake in worst
    ]
    images = [inspection.rows.x[mistake.row_index] for mistake in worst]
    return _plot_image_grid(images, captions, shape, 4)


@use_report_style
def receptive_fields(run: Subject) -> Figure:
    """Show the pixel weights of the first layer's units with the largest norms."""
    fields = _compute_receptive_fields(Inspection.from_subject(run))
    column_count = min(8, len(fields))
    row_count = math.ceil(len(fields) / column_count)
    padding = [(0, row_count * column_count - len(fields)), (0, 1), (0, 1)]
    tiles = np.pad(fields, padding, constant_values=np.nan)
    grid = np.vstack([np.hstack(list(row)) for row in np.split(tiles, row_count)])
    figure = create_figure(min(6, 0.9 + FIGURE_WIDTH * len(grid) / grid.shape[1]))
    axes = figure.add_subplot()
    image = axes.imshow(grid, DIVERGING_COLORMAP, vmin=-1, vmax=1)
    axes.set_axis_off()
    figure.colorbar(
        image, location="bottom", shrink=0.6, label="weight, as a share of the unit's largest"
    )
    return figure


def _compute_receptive_fields(inspection: Inspection) -> Array:
    """Return (units, height, width), with each unit scaled to a largest magnitude of 1."""
    shape = inspection.image_shape
    features = inspection.run.model.features
    if getattr(features, "chosen", None) is not None:
        raise NotApplicable("The first layer takes only some of the pixels.")
    layer = get_first_dense_layer(inspection.run)
    weight = layer.weight.detach().cpu()
    if isinstance(layer, Conv):
        weight = weight.view(9, -1, layer.width).mean(1)
        shape = (3, 3)
    else:
        is_label = get_label_input_mask(inspection.run)
        weight = weight.masked_fill(is_label[:, None], 0)[: features.output_size]
    weight = weight[:, weight.square().sum(0).topk(min(MAX_FIELDS, weight.shape[1])).indices]
    if isinstance(features.basis, torch.Tensor):
        weight = features.basis.cpu() @ weight
    fields = np.stack([_to_channels_last(field, shape).mean(2) for field in weight.T.numpy()])
    return fields / np.abs(fields).max((1, 2), keepdims=True).clip(1e-30)


def _to_channels_last(values: Array, shape: tuple[int, ...]) -> Array:
    """Return (height, width, channels), taking the shorter end axis of `shape` as the channels."""
    image_shape = ImageShape.infer(shape, "first" if shape[0] < shape[-1] else "last")
    return image_shape.to_planes(torch.tensor(values, dtype=torch.float32))[0].movedim(0, 2).numpy()


def _plot_image_grid(
    images: Sequence[Array], captions: Sequence[str], shape: tuple[int, ...], column_count: int
) -> Figure:
    pixels = np.stack([_to_channels_last(image, shape) for image in images])
    pixels = pixels[..., :3] if pixels.shape[3] in (3, 4) else pixels.mean(3)
    pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    row_count = math.ceil(len(pixels) / column_count)
    figure = create_figure((1.3 + 0.17 * len(captions[0].splitlines())) * row_count)
    for number, (image, caption) in enumerate(zip(pixels, captions, strict=True), 1):
        axes = figure.add_subplot(row_count, column_count, number)
        axes.imshow(image, "gray", vmin=0, vmax=1)
        axes.set_title(caption, size=9)
        axes.set_axis_off()
    return figure
