"""Writes output files so that a failure leaves each as it was."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from torch_mlc.errors import CompileError


def write_outputs(contents: Mapping[str, bytes]) -> None:
    """Writes each path's bytes, replacing no file until all are written. `-` is standard output."""
    temporaries: dict[str, str] = {}
    try:
        for path, data in contents.items():
            with _writing(path):
                if _is_stream(path):
                    _write_stream(path, data)
                    continue
                # Beside the link's target, as a rename cannot cross file systems.
                directory = os.path.dirname(os.path.realpath(path))
                temporaries[path] = os.path.join(directory, f".mlc-{os.urandom(8).hex()}.tmp")
                with open(temporaries[path], "xb") as file:
                    file.write(data)
                if os.path.exists(path):
                    shutil.copymode(path, temporaries[path])
        for path, temporary in temporaries.items():
            with _writing(path):
                os.replace(temporary, os.path.realpath(path))
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                os.unlink(temporary)


def _is_stream(path: str) -> bool:
    """Whether a rename would replace a device, a pipe or a file that the shell has open."""
    if path in ("-", "/dev/stdout") or path.startswith("/dev/fd/"):
        return True
    return not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path))


def _write_stream(path: str, data: bytes) -> None:
    descriptor = os.dup(sys.stdout.fileno()) if path in ("-", "/dev/stdout") else path
    with open(descriptor, "wb") as file:
        file.write(data)


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CompileError(f"cannot write '{path}': {error.strerror}") from None
