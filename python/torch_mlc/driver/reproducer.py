"""Turns a failed job into the user's one exception, and a file with which `mlc-opt` fails alike."""

import shlex
import tempfile
from contextlib import suppress

from torch_mlc.driver.jobs import NO_STAGE, Job, PrintLevel, PrintSource, SplitGraph
from torch_mlc.driver.pool import POOL, JobError
from torch_mlc.errors import CompileError


def report(error: JobError) -> CompileError:
    if error.stage == NO_STAGE and not error.failure.details:
        return CompileError(error.failure.message, error.failure.location)
    try:
        advice = f"To reproduce it: {_write_reproducer(error)}"
    except OSError as cause:
        advice = f"A reproducer could not be written: {cause}"
    return CompileError(f"{error}\n{advice}", error.failure.location)


def _write_reproducer(error: JobError) -> str:
    job, text = error.job, _as_text(error.job)
    suffix = ".mlirbc" if text is None else ".mlir"
    with tempfile.NamedTemporaryFile(prefix="mlc-reproducer-", suffix=suffix, delete=False) as file:
        options = ["--target", job.target.name, "--emit", _last_level(job)]
        command = shlex.join(["mlc-opt", file.name, *options])
        if text is None:
            file.write(job.source)
        else:
            notes = "\n\n".join([command, str(error), error.failure.details]).strip()
            header = "".join(f"// {line}".rstrip() + "\n" for line in notes.splitlines())
            file.write(f"{header}\n{text}".encode(errors="replace"))
    return command


def _as_text(job: Job) -> str | None:
    """None if the module cannot even be parsed and printed, which is why a worker tries it."""
    texts: list[str] = []
    with suppress(JobError, CompileError):
        POOL.run([PrintSource(job.source, job.target)], lambda _, text, __: texts.append(text))
    return texts[0] if texts else None


def _last_level(job: Job) -> str:
    if isinstance(job, SplitGraph):
        return "fused"
    if isinstance(job, PrintLevel):
        return job.level
    return "ptx" if job.target.is_gpu else "llvm"
