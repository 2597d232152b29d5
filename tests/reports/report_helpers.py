"""Data and parsing for the tests in this directory."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from helpers import make_blobs

from fwdfwd.reports.style import FIGURE_SIGNATURE


def save_noisy_data(shape=(4, 4), classes=3):
    """Some labels are wrong, so that there are mistakes to show."""
    x, y = make_blobs(300, shape, classes)
    y[::7] = (y[::7] + 1) % classes
    np.savez("d.npz", x=x, y=y)
    return "d.npz"


def read_card_titles(path):
    return set(re.findall(r"<h3>(.*?)</h3>", Path(path).read_text("utf-8")))


def read_figure_texts(path):
    """Return every text in the figures of the report at `path`."""
    images = re.findall(r'base64,([^"]*)', Path(path).read_text("utf-8"))
    return {t for svg in images for t in ElementTree.fromstring(base64.b64decode(svg)).itertext()}


def render_texts_only(figure, file_format):
    """A replacement for `render_figure`, whose layout and drawing take most of a report's time."""
    root = ElementTree.Element(file_format, creator=FIGURE_SIGNATURE)
    texts = [text for legend in figure.legends for text in legend.texts]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
    for text in texts:
        ElementTree.SubElement(root, "text").text = text.get_text()
    return ElementTree.tostring(root)
