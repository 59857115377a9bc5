"""The life of a worker process: it answers one job at a time, and exits when it is not needed."""

import faulthandler
import fcntl
import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from torch_mlc.driver.fingerprint import fingerprint
from torch_mlc.driver.jobs import Done, Failed, Message, Ready, Stage
from torch_mlc.driver.serialization import deserialize, serialize
from torch_mlc.errors import CompileError


def main(descriptor: int, idle_seconds: float, most_bytes: int) -> None:
    _die_with_parent()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # Collecting between jobs costs the user no time.
    connection = Connection(descriptor)

    def send(message: Message) -> None:
        connection.send_bytes(serialize(message))

    before = fingerprint()
    from torch_mlc.driver import work

    # If the source changed meanwhile, no fingerprint describes the code that was loaded.
    send(Ready(before if fingerprint() == before else ""))
    gc.freeze()
    with suppress(EOFError, ConnectionError):
        while connection.poll(idle_seconds):
            connection.send_bytes(_answer(work.carry_out, connection.recv_bytes(), send))
            gc.collect()
            gc.freeze()  # What survives is in caches, which each collection would walk again.
            if _resident_bytes() > most_bytes:
                break
    os._exit(0)


def _die_with_parent() -> None:
    """Standard input is a pipe that only the parent holds open. When it closes, the kernel sends
    SIGIO, which ends this process and its ptxas even in the middle of native code.

    `PR_SET_PDEATHSIG` would fire as soon as the thread that started us ended."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    with suppress(OSError):  # Where a sandbox lacks this, we exit after the current job.
        fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def _resident_bytes() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


def _answer(carry_out: Callable[..., Any], job: bytes, send: Callable[[Message], None]) -> bytes:
    try:
        return serialize(Done(carry_out(deserialize(job), lambda name: send(Stage(name)))))
    except CompileError as error:
        return serialize(Failed(error.message, error.location))
    except Exception as error:
        message = f"internal error: {type(error).__name__}: {error}"
        return serialize(Failed(message, details=traceback.format_exc()))
