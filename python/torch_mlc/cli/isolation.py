"""Runs a tool in a child process, so that a crash in native code becomes one diagnostic.

MLIR's parser and passes segfault or abort on some inputs. The child keeps the name of what it is
doing in memory that it shares with the parent, which reads it if the child dies.
"""

import ctypes
import faulthandler
import mmap
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NoReturn

from torch_mlc.cli.diagnostics import Diagnostic
from torch_mlc.errors import CompileError

_PR_SET_PDEATHSIG = 1
_FINISHED = "finished"
# Enough to walk the longest expression that `limits` lets through.
_PYTHON_FRAMES = 5000


class Progress:
    """The child's side: names each stage of the work, and holds what native code prints."""

    def __init__(self, native_stderr: IO[bytes]) -> None:
        self._shared = mmap.mmap(-1, 512)
        self._native_stderr = native_stderr

    @property
    def current(self) -> str:
        return self._shared[:].rstrip(b"\0").decode(errors="replace")

    @current.setter
    def current(self, name: str) -> None:
        size = len(self._shared)
        self._shared[:] = name.encode(errors="replace")[:size].ljust(size, b"\0")

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Blames `name` for a crash or an unexpected exception inside the block."""
        outer, self.current = self.current, name
        try:
            yield
        except (CompileError, BrokenPipeError):
            raise
        except MemoryError:
            raise CompileError(f"{name} ran out of memory") from None
        except Exception as error:
            if os.environ.get("MLC_TRACEBACK"):
                sys.excepthook(type(error), error, error.__traceback__)
            raise CompileError(
                f"internal error in {name}: {type(error).__name__}: {error} "
                "(set MLC_TRACEBACK=1 for a traceback)"
            ) from None
        finally:
            self.current = outer
            sys.stderr.write(self.take_native_output())

    def take_native_output(self) -> str:
        """What native code has written to standard error since the last call."""
        self._native_stderr.seek(0)
        text = self._native_stderr.read().decode(errors="replace")
        self._native_stderr.seek(0)
        self._native_stderr.truncate()
        return text


Tool = Callable[[Sequence[str], Progress], int]
"""Takes the command line's arguments, and gives the exit status."""


def run_isolated(program: str, work: Tool) -> int:
    """Returns the exit status of `work`, or 1 after a diagnostic if it raised or crashed."""
    with tempfile.TemporaryFile(buffering=0) as native_stderr:
        progress = Progress(native_stderr)
        # Python's handler would wait for a long native pass to return, then print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        child = os.fork()
        if child == 0:
            _prepare_child(native_stderr)
            _run_child(program, work, progress)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if progress.current == _FINISHED:
            return status
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = progress.take_native_output().strip().splitlines()[-1:]
        message = ": ".join([f"{progress.current or program} crashed ({cause})", *last_words])
        Diagnostic("error", message).report(program)
        return 1


def _prepare_child(native_stderr: IO[bytes]) -> None:
    if sys.platform == "linux":
        # Whoever kills the tool knows only the parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(_PYTHON_FRAMES)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(native_stderr.fileno(), 2)
    if os.environ.get("MLC_TRACEBACK"):
        faulthandler.enable(sys.stderr)


def _run_child(program: str, work: Tool, progress: Progress) -> NoReturn:
    status = 1
    try:
        with progress.stage(program):
            status = work(sys.argv[1:], progress)
    except CompileError as error:
        Diagnostic.from_error(error).report(program)
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except SystemExit as request:  # From argparse, after --help.
        status = 1 if request.code else 0
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        progress.current = _FINISHED
        os._exit(status)
