"""Hands jobs to workers. It has no threads of its own, so a fork at any moment finds it usable."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from torch_mlc.driver.jobs import NO_STAGE, Done, Failed, Job, Ready, Stage
from torch_mlc.driver.worker import Worker
from torch_mlc.errors import CompileError

_MAX_WORKERS = 16
# About what a worker takes to start. Jobs that have waited this long are worth more workers.
_PATIENCE_SECONDS = 0.25
_JOBS_PER_NEW_WORKER = 3
# Every worker in turn may have chosen to exit just before a job reached it.
_ATTEMPTS = 2 * _MAX_WORKERS


class JobError(Exception):
    def __init__(self, job: Job, stage: str, failure: Failed) -> None:
        super().__init__(failure.message + (f" (in {stage})" if stage else ""))
        self.job, self.stage, self.failure = job, stage, failure


@dataclass
class _Task:
    number: int
    job: Job
    stage: str | None = None
    """None until a worker has begun."""
    attempts: int = 0


OnResult = Callable[[int, Any, str], None]
"""Gets a job's position, its result, and the fingerprint of the worker that made it."""
OnFailure = Callable[[JobError], None]


class Pool:
    """Threads take turns, since one batch of jobs can keep every core busy."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._lock = threading.Lock()

    def prepare(self, count: int) -> None:
        """Starts workers until there are `count`, or one a core, and does not wait for them."""
        if self._lock.acquire(blocking=False):
            try:
                with suppress(CompileError):  # A batch reports that, if it comes to need one.
                    self.grow(count)
            finally:
                self._lock.release()

    def run(
        self,
        jobs: Sequence[Job],
        on_result: OnResult,
        on_failure: OnFailure | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `on_failure`, the first job that fails raises its `JobError`, and the others
        stop. Calls `tick` a few times a second."""
        with self._lock:
            _Batch(self, jobs, on_result, on_failure).run(tick)

    def grow(self, count: int) -> None:
        for worker in [worker for worker in self.workers if worker.process.poll() is not None]:
            self.remove(worker)
        self.add(count - len(self.workers))

    def add(self, count: int) -> None:
        for _ in range(min(count, worker_limit() - len(self.workers))):
            self.workers.append(Worker())

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.stop()

    def stop(self) -> None:
        while self.workers:
            self.remove(self.workers[-1])

    def forget_after_fork(self) -> None:
        self._lock = threading.Lock()
        while self.workers:
            self.workers.pop().disown()


class _Batch:
    def __init__(
        self, pool: Pool, jobs: Sequence[Job], on_result: OnResult, on_failure: OnFailure | None
    ) -> None:
        self._pool, self._on_result, self._on_failure = pool, on_result, on_failure
        self._waiting = deque(_Task(number, job) for number, job in enumerate(jobs))
        self._running: dict[Worker, _Task] = {}
        self._last_growth = time.monotonic()

    def run(self, tick: Callable[[], None]) -> None:
        try:
            self._pool.grow(0)
            while self._waiting or self._running:
                self._hand_out()
                self._add_workers()
                workers = {worker.connection: worker for worker in self._pool.workers}
                readable = wait(list(workers), _PATIENCE_SECONDS / 2)
                for connection, worker in workers.items():
                    if connection in readable:
                        self._listen_to(worker)
                tick()
        finally:
            # After an error or Ctrl-C, these are in the middle of work that nobody wants.
            for worker in self._running:
                self._pool.remove(worker)

    def _hand_out(self) -> None:
        for worker in self._pool.workers:
            if self._waiting and worker.fingerprint is not None and worker not in self._running:
                task = self._running[worker] = self._waiting.popleft()
                worker.send(task.job)

    def _add_workers(self) -> None:
        wanted = len(self._waiting) // _JOBS_PER_NEW_WORKER
        if not self._pool.workers:
            self._pool.add(1)
        elif any(worker.fingerprint is None for worker in self._pool.workers):
            self._last_growth = time.monotonic()
        elif self._waiting and time.monotonic() - self._last_growth > _PATIENCE_SECONDS:
            with suppress(CompileError):  # Those that there are will do.
                self._pool.add(max(wanted, 1))
            self._last_growth = time.monotonic()

    def _listen_to(self, worker: Worker) -> None:
        try:
            message = worker.receive()
        except BaseException:  # Half a message may have been read.
            self._running.pop(worker, None)
            self._pool.remove(worker)
            raise
        match message:
            case Ready():
                worker.fingerprint = message.fingerprint
            case Stage():
                self._running[worker].stage = message.name
            case Done():
                if output := worker.take_output():
                    print(output, end="", file=sys.stderr)
                assert worker.fingerprint is not None
                self._on_result(
                    self._running.pop(worker).number, message.result, worker.fingerprint
                )
            case Failed():
                task = self._running.pop(worker)
                if message.details:  # Only an error that was raised on purpose leaves it sound.
                    self._pool.remove(worker)
                self._fail(task, message)
            case None:
                self._bury(worker)

    def _bury(self, worker: Worker) -> None:
        failure, task = worker.cause_of_death(), self._running.pop(worker, None)
        self._pool.remove(worker)
        if worker.fingerprint is None and not self._pool.workers:
            raise CompileError(f"cannot start a compile worker: {failure.message}")
        if task is not None:
            task.attempts += 1
            if task.stage is not None or task.attempts == _ATTEMPTS:
                self._fail(task, failure)
            else:
                self._waiting.appendleft(task)

    def _fail(self, task: _Task, failure: Failed) -> None:
        error = JobError(task.job, task.stage or NO_STAGE, failure)
        if self._on_failure is None:
            raise error
        self._on_failure(error)


def worker_limit() -> int:
    setting = os.environ.get("MLC_WORKERS")
    if not setting:
        return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if not setting.isdecimal() or int(setting) == 0:
        raise CompileError(f"MLC_WORKERS must be a whole number above zero, not {setting!r}")
    return int(setting)


POOL = Pool()
atexit.register(POOL.stop)
os.register_at_fork(after_in_child=POOL.forget_after_fork)
