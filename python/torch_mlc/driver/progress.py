"""One line on a terminal that says how far a long compile has come."""

import sys
import time
from contextlib import suppress

QUIET_SECONDS = 2.0

_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """Prints nothing for a short compile, or where standard error is a file or a pipe."""

    def __init__(self) -> None:
        self.activity = ""
        self._start = time.monotonic()
        self._shown = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._show("")

    def tick(self) -> None:
        seconds = time.monotonic() - self._start
        if seconds >= QUIET_SECONDS:
            self._show(f"torch-mlc: {self.activity} ({seconds:.0f} s)")

    def _show(self, line: str) -> None:
        if line != self._shown:
            self._shown = line
            # Programs close standard error, and replace it with None or with their own objects.
            with suppress(AttributeError, OSError, ValueError):
                if sys.stderr.isatty():
                    print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
