"""The `fwdfwd` command: arguments, printing and exit codes."""

import contextlib
import gc
import io
import os
import sys

from fwdfwd.cli.commands import app
from fwdfwd.cli.console import print_stderr


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a class name's letters.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    # Imports create a million long-lived objects. Garbage collection of them, during the imports
    # and again at exit, would take a third of a short command's time.
    gc.set_threshold(200_000)
    try:
        _run_app()
    except OSError as error:  # Commands handle all others, so this is from printing.
        # Discard the buffered output, which would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has exited.
            sys.exit(1)
        with contextlib.suppress(OSError):
            print_stderr(f"Error: Cannot write to standard output: {error.strerror or error}")
        sys.exit(2)
    finally:
        gc.freeze()


def _run_app() -> None:
    try:
        app(prog_name="fwdfwd")
    finally:
        if sys.stdout:
            sys.stdout.flush()  # A failure at exit could not be handled.
