"""What a run found, as plain data."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

GENERATED, LIBRARY, UNTRACEABLE = "generated", "library", "untraceable"
WRONG, ERROR, CRASH = "wrong", "error", "crash"
FAILURES = (WRONG, ERROR, CRASH)

DTYPES = ("float32", "bfloat16", "float16", "int64", "bool")


@dataclass(frozen=True)
class Result:
    """How the samples of one op fared in one dtype.

    `status` is one of:

    - `GENERATED`, `LIBRARY`: all match eager, and none or some make a library call;
    - `UNTRACEABLE`: each one fails with `backend="aot_eager"` too, so the fault is PyTorch's;
    - `WRONG`, `ERROR`, `CRASH`: one differs from eager, raises, or ends the process.
    """

    op: str
    dtype: str
    status: str
    passed: int = 0
    """How many samples match eager."""
    library_calls: list[str] = field(default_factory=list)
    detail: str = ""


def save(results: Iterable[Result], path: Path) -> None:
    lines = (json.dumps(asdict(result)) for result in results)
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


def load(path: Path) -> list[Result]:
    return [Result(**entry) for entry in json.loads(path.read_text(encoding="utf-8"))]
