"""The disk cache of compiled functions, and compilation without it."""

import errno
import shutil
import sys
from pathlib import Path

import numba
import pytest
from helpers import run_python
from numba.core import caching

import fwdfwd
from fwdfwd.kernels import numba_cache
from fwdfwd.kernels.jit import compile_function


@pytest.fixture(autouse=True)
def _use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "numba"))


def increment(value):
    return value + 1


def count_cache_hits():
    """Compile and call `increment`, as a new process would."""
    function = compile_function(increment)
    assert function(1) == 2
    return sum(function.stats.cache_hits.values())


def test_a_change_to_any_kernel_source_invalidates_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba_cache, "SOURCE_DIRECTORY", tmp_path)
    (tmp_path / "inlined.py").write_text("SHIFT = 16")
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (tmp_path / "inlined.py").write_text("SHIFT = 17")
    numba_cache._compute_sources_digest.cache_clear()
    assert count_cache_hits() == 0


def test_a_full_disk_is_a_cache_miss(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_a_truncated_cache_file_is_a_cache_miss(tmp_path):
    count_cache_hits()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (caching, "FunctionCache"),
        (caching.Cache, "_load_overload"),
        (caching.Cache, "_save_overload"),
    ],
)
def test_functions_compile_without_a_private_numba_attribute(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_functions_compile_without_the_private_numba_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.core.caching", None)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_a_kernel_needs_no_c_compiler_and_no_writable_cache_directory(tmp_path):
    package = tmp_path / "site" / "fwdfwd"
    shutil.copytree(Path(fwdfwd.__file__).parent, package)
    # Regular files block the cache directories, since permissions do not apply to root.
    shutil.rmtree(package / "kernels" / "__pycache__", ignore_errors=True)
    (package / "kernels" / "__pycache__").touch()
    blocked_path = tmp_path / "blocked"
    blocked_path.touch()
    variables = "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "PATH"
    environment = dict.fromkeys(variables, str(blocked_path)) | {"PYTHONPATH": str(package.parent)}
    script = """
import fwdfwd, torch
from fwdfwd.kernels.lengths import compute_lengths
print(fwdfwd.__file__, compute_lengths(torch.tensor([[3.0, 4.0]])).item())
"""
    result = run_python("-c", script, env=environment)
    assert result.stdout.split() == [str(package / "__init__.py"), "5.0"], result.stderr
