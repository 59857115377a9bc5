"""Messages for the user, in the form that MLIR's own tools print."""

import argparse
import difflib
import sys
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from torch_mlc.errors import CompileError

# MLIR quotes whole types and attributes, which can be as long as the input.
_MAX_MESSAGE_LENGTH = 2000


class Diagnostic(NamedTuple):
    severity: str
    message: str
    location: str = ""

    @classmethod
    def from_error(cls, error: CompileError) -> "Diagnostic":
        return cls("error", error.message, error.location)

    def report(self, default_location: str) -> None:
        """Prints one line, with nothing in it that a terminal would act on."""
        message = " ".join(self.message.splitlines()).strip()
        if len(message) > _MAX_MESSAGE_LENGTH:
            message = message[:_MAX_MESSAGE_LENGTH] + "..."
        line = f"{self.location or default_location}: {self.severity}: {message}"
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr)


class ArgumentParser(argparse.ArgumentParser):
    """Answers a bad command line with one diagnostic, not a page of usage."""

    def error(self, message: str) -> NoReturn:
        raise CompileError(f"{message} (see --help)")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word; empty if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean '{close[0]}'?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
