"""Times the first call of a model, and measures its GPU memory, in a process for each backend.

python -m tools.benchmark.startup gpt2_b1 bert_b1 resnet50_b1 gpt2_train
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time

import torch

from .measure import compile_with
from .workloads import WORKLOADS

# The second `mlc` finds the cache that the first one filled.
_BACKENDS = ("trace-only", "inductor", "reduce-overhead", "mlc", "mlc")
_CACHES = ("MLC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _reset_peak() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _peak_mib() -> str:
    return f"{torch.cuda.max_memory_reserved() >> 20} ({torch.cuda.max_memory_allocated() >> 20})"


@torch.no_grad()
def _measure(name: str, backend: str) -> None:
    """Gets ready, and then waits for a line of input, so that only one process works at a time."""
    with torch.device("cuda"):
        workload = WORKLOADS[name](False)
        inputs = [workload.make_arguments(), workload.make_arguments()]
    torch.set_grad_enabled(workload.trains)
    workload.step(workload.program)(*inputs[0])  # Loads the libraries, which every backend needs.
    _reset_peak()
    resident = _peak_mib()
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    run = workload.step(compile_with(backend, workload.program, inputs[0], not workload.trains))
    run(*inputs[0])
    torch.cuda.synchronize()
    seconds, peaks = time.perf_counter() - start, []
    for _ in range(2):
        for arguments in inputs * 5:
            run(*arguments)
        peaks.append(_peak_mib())
        _reset_peak()
    line = f"{name:<14} {backend:<16} first call {seconds:5.2f} s; MiB reserved (allocated):"
    line += f" {resident} before, at most {peaks[0]} in the first calls, {peaks[1]} later"
    if package := sys.modules.get("torch_mlc"):
        line += f"; {package.counters()['kernels_compiled']} kernels compiled"
    print(line, flush=True)


def _start(name: str, backend: str, folder: str) -> subprocess.Popen[str]:
    caches = {variable: os.path.join(folder, name, variable) for variable in _CACHES}
    command = [sys.executable, "-m", __spec__.name, name, "--only", backend]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | caches, stdin=pipe, stdout=pipe, text=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark.startup",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--only", metavar="BACKEND", help="in this process, with the usual caches")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.only:
        _measure(options.names[0], options.only)
        return 0
    with tempfile.TemporaryDirectory(prefix="mlc-startup-", ignore_cleanup_errors=True) as folder:
        processes = [_start(name, each, folder) for name in options.names for each in _BACKENDS]
        for process in processes:
            assert process.stdout
            process.stdout.readline()
        for process in processes:
            assert process.stdin and process.stdout
            process.stdin.close()
            print(process.stdout.readline(), end="", flush=True)
        return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    sys.exit(main())
