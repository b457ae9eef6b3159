"""How every command runs: errors and warnings in one line, a quiet closed pipe, and no half-written file."""

from __future__ import annotations

import atexit
import gc
import os
import re
import signal
import sys
import warnings
from typing import Any

import click

from ..errors import printable

# The library's messages name arguments, and here those are options.
_FLAG = re.compile(r"(?<=[Pp]ass )(?:(overwrite|raw)=True|(?=\w+=))")


class Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        # Collecting among numba's many objects, while it loads and again at exit, took a third of a short command.
        thresholds = gc.get_threshold()
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {one_line(message)}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
            sys.exit(128 + signal.SIGPIPE)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            raise click.ClickException(one_line(error)) from None
        finally:
            signal.signal(signal.SIGTERM, before)
            gc.set_threshold(*thresholds)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def one_line(problem: Any) -> str:
    text = str(problem)
    if isinstance(problem, OSError) and problem.strerror:
        text = f"{problem.filename}: {problem.strerror}" if problem.filename else problem.strerror
    elif not isinstance(problem, str | ValueError | TypeError | OSError | ImportError | Warning):
        text = f"{type(problem).__name__}: {text}"
    return printable(_FLAG.sub(lambda match: f"--{match[1]}" if match[1] else "-o ", text))
