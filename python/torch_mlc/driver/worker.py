"""A worker process, as its parent sees it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe

from torch_mlc.driver.fingerprint import CHANGED, package_folders
from torch_mlc.driver.jobs import Failed, Job, Message
from torch_mlc.driver.serialization import deserialize, serialize
from torch_mlc.errors import CompileError

# A worker holds about 100 MB of its own, and takes under half a second to start again.
IDLE_SECONDS = 60.0

# `multiprocessing` would import the user's script, and refuses to run in a daemonic process.
PROGRAM = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from torch_mlc.driver.worker_main import main
main(*arguments)
"""


class Worker:
    def __init__(self) -> None:
        self.fingerprint: str | None = None
        """Of the code that the process loaded, once it is ready for jobs."""
        self.connection, theirs = Pipe()
        # A pipe would stall the worker once it was full.
        self._output = open(os.memfd_create("torch-mlc-worker"), "a+b", buffering=0)  # noqa: SIM115
        arguments = json.dumps([_import_paths(), theirs.fileno(), IDLE_SECONDS])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", PROGRAM, arguments],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # MLIR's bindings import NumPy, which would start a thread for each core.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C goes to the parent alone, which decides what to stop.
            )
        except OSError as error:
            self.connection.close()
            self._output.close()
            raise CompileError(f"cannot start a compile worker: {error}") from None
        finally:
            theirs.close()

    def send(self, job: Job) -> None:
        with suppress(ConnectionError):  # `receive` will tell of its death.
            self.connection.send_bytes(serialize(job))

    def receive(self) -> Message | None:
        """None if the process has died."""
        try:
            return deserialize(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None
        except ValueError as error:
            raise CompileError(f"cannot read a worker's answer ({error}): {CHANGED}?") from None

    def take_output(self) -> str:
        """What the process has printed since the last call."""
        self._output.seek(0)
        data = self._output.read()
        self._output.truncate(0)
        return data.decode(errors="replace")

    def cause_of_death(self) -> Failed:
        status, output = self.process.wait(), self.take_output()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if status == -signal.SIGKILL:
            cause = "killed, perhaps for want of memory"
        # The Python stack that follows a crash is for the reproducer.
        last_words = output.partition("Fatal Python error")[0].strip().splitlines()[-1:]
        return Failed(": ".join([f"the compiler died ({cause})", *last_words]), details=output)

    def stop(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._close()

    def disown(self) -> None:
        """For a forked copy of the parent, which must neither use the worker nor keep it alive."""
        self.process.returncode = 0
        self._close()

    def _close(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.connection.close()
        self._output.close()


def _import_paths() -> list[str]:
    """The entry that led to our packages may be gone by now, or relative to another folder."""
    paths = [path for path in sys.path if isinstance(path, str)]
    ours = [str(folder.parent) for folder in package_folders()]
    return [path for path in ours if path not in paths] + paths
