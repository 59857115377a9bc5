"""Processes that compile side by side, and then take turns on the GPU."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")


class Turn:
    """Entering it waits until every process is ready, and then until no other is timing."""

    def __init__(self, ready: Any, lock: Any) -> None:
        self._ready, self._lock, self.was_taken = ready, lock, False

    @contextmanager
    def take(self) -> Iterator[None]:
        self.was_taken = True
        torch.cuda.empty_cache()
        self._ready.wait()
        with self._lock:
            yield
            torch.cuda.empty_cache()


def in_turns(work: Callable[..., _Result], cases: Sequence[tuple[Any, ...]]) -> Iterator[_Result]:
    """`work(*case, turn)` for each case, in a process of its own. A failure is raised last, so that
    it does not cost the others' results."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        turn = Turn(manager.Barrier(len(cases)), manager.Lock())
        runs = [pool.submit(_run, work, turn, case) for case in cases]
        for run in sorted(runs, key=lambda run: run.exception() is not None):
            yield run.result()


def _run(work: Callable[..., _Result], turn: Turn, case: tuple[Any, ...]) -> _Result:
    try:
        return work(*case, turn)
    finally:
        if not turn.was_taken:  # The others must not wait for a process that has failed.
            with turn.take():
                pass
