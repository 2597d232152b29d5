"""A run rejects a custom component whose code has changed, and accepts one that was reformatted."""

import runpy
import sys
from pathlib import Path

import pytest
from helpers import make_blobs, train_small

import fwdfwd
from fwdfwd.nn import components
from fwdfwd.nn.component_digests import compute_digests

pytestmark = pytest.mark.usefixtures("empty_registry")

SOURCE = """\
import functools

import torch

POWER = 2
OPTIONS = {"scale": 1.0}
calls = []
call_count = 0


def magnitude(h, floor=0.0):
    return h.abs() + floor


@functools.cache
def get_offset():
    return sum([n / 10 for n in range(3)])


class Scale(torch.nn.Module):
    BIAS = 0.0

    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.noise = torch.nn.Parameter(torch.rand(1))

    def forward(self, h):
        return h * self.gain + self.BIAS


scale = Scale(1.5)


def energy(h):
    global call_count
    call_count += 1
    calls.append(f"{h.shape[0]:>{POWER}} rows")
    return scale(magnitude(h) ** POWER).mean(-1) * OPTIONS["scale"] + get_offset()
"""


def register_source(source):
    Path("plugin.py").write_text(source)
    components.register_file("plugin.py")
    return components.find_component("goodness", "energy")


def compute_source_digest(source):
    return compute_digests(register_source(source))["source"]


def test_the_source_digest_is_the_same_in_every_release_and_python_version():
    assert (
        compute_source_digest(SOURCE)
        == "1493079a10f612cd7bad355c732ae51eb2cf5509edd1181bfdf116bda789f27b"
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".mean(-1)", ".sum(-1)"),
        ("POWER = 2", "POWER = 3"),
        ('"scale": 1.0', '"scale": 2.0'),
        ("h.abs() + floor", "h.abs() - floor"),
        ("floor=0.0", "floor=0.1"),
        ("n / 10", "n / 20"),
        ("Scale(1.5)", "Scale(2.5)"),
        ("BIAS = 0.0", "BIAS = 1.0"),
        ("h * self.gain", "h / self.gain"),
    ],
)
def test_a_change_to_the_code_or_what_it_uses_changes_the_digest(old, new):
    assert compute_source_digest(SOURCE.replace(old, new)) != compute_source_digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def energy(h):", '# A comment.\ndef energy(h: torch.Tensor):\n    """A docstring."""'),
        ("h.abs() + floor", "(\n        h.abs()  # A comment.\n        + floor\n    )"),
        ('"scale"', "'scale'"),
        ("calls = []", "calls = []\nh = 3\n\ndef unused():\n    return 1\n"),
        ("\n", "\r\n"),
    ],
)
def test_comments_formatting_and_unused_code_do_not_change_the_digest(old, new):
    assert compute_source_digest(SOURCE.replace(old, new)) == compute_source_digest(SOURCE)


def test_a_change_to_an_imported_helper_module_changes_the_digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = set()
    for body in "h.abs()", "h.square()":
        Path("component_helpers.py").write_text(f"def transform(h):\n    return {body}\n")
        source = (
            "import component_helpers\ndef energy(h):\n    return component_helpers.transform(h)\n"
        )
        digests.add(compute_source_digest(source))
        del sys.modules["component_helpers"]
    assert len(digests) == 2


def test_load_resume_and_sweep_detect_a_changed_helper():
    def run_sweep():
        options = {"goodness": "energy", "widths": [8], "epochs": 1}
        return fwdfwd.sweep(make_blobs(), seeds=1, jobs=1, out="sweep", **options).best.runs[0].name

    register_source(SOURCE)
    train_small(out="run", goodness="energy")
    fwdfwd.load("run")  # The call counters have changed, and are not part of the digest.
    run_name = run_sweep()
    register_source(SOURCE.replace("h.abs()", "h.relu()"))
    for function in fwdfwd.load, fwdfwd.resume:
        with pytest.raises(fwdfwd.SettingsError, match=r"'energy'.*has changed"):
            function("run")
    assert run_sweep() != run_name


def test_a_component_without_source_is_compared_by_bytecode():
    def define(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return namespace["energy"]

    source = "import torch\ndef energy(h):\n    return torch.abs(h).mean(-1)\n"
    train_small(out="run", goodness=define(source))
    Path("plugin.py").write_text(source)
    fwdfwd.load("run", parts=[runpy.run_path("plugin.py")["energy"]])
    with pytest.raises(fwdfwd.SettingsError, match="has changed"):
        fwdfwd.load("run", parts=[define(source.replace("abs", "exp"))])
    with pytest.warns(UserWarning, match="Cannot verify"):
        components.check_unchanged("energy", define(source), {"bytecode-cpython-39": "0"})


def test_a_file_edited_after_its_import_is_not_taken_for_the_running_code():
    component = register_source(SOURCE)
    Path("plugin.py").write_text(SOURCE.replace("h.abs()", "h.relu()"))
    assert "source" not in compute_digests(component)
