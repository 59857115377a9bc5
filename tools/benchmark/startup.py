"""Times the first call of a model in a process for each backend. On a GPU, also gives its memory.

python -m tools.benchmark.startup gpt2_b1 bert_b1 resnet50_b1 gpt2_train
"""

import argparse
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from .measure import BACKENDS, compile_with
from .workloads import WORKLOADS, Arguments, Scale

# The second `mlc` finds the cache that the first one filled.
_USUAL = {
    "cuda": ("dynamo-only", "trace-only", "reduce-overhead", "mlc", "mlc"),
    "cpu": ("dynamo-only", "trace-only", "inductor", "mlc", "mlc"),
}
_CACHES = ("MLC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _reset_peak() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _peak_mib() -> str:
    return f"{torch.cuda.max_memory_reserved() >> 20} ({torch.cuda.max_memory_allocated() >> 20})"


def _later_peaks(run: Callable[..., Any], inputs: list[Arguments]) -> str:
    peaks = []
    for _ in range(2):
        for arguments in inputs * 5:
            run(*arguments)
        peaks.append(_peak_mib())
        _reset_peak()
    return f"at most {peaks[0]} in the first calls, {peaks[1]} later"


@torch.no_grad()
def _measure(name: str, backend: str, device: str) -> None:
    """Gets ready, and then waits for a line of input, so that only one process works at a time."""
    is_gpu = device == "cuda"
    with torch.device(device):
        workload = WORKLOADS[name](Scale.FULL if is_gpu else Scale.CPU)
        inputs = [workload.make_arguments(), workload.make_arguments()]
    torch.set_grad_enabled(workload.trains)
    workload.step(workload.program)(*inputs[0])  # Loads the libraries, which every backend needs.
    if is_gpu:
        _reset_peak()
        resident = _peak_mib()
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    run = workload.step(compile_with(backend, workload.program, inputs[0], not workload.trains))
    run(*inputs[0])
    if is_gpu:
        torch.cuda.synchronize()
    line = f"{name:<14} {backend:<16} first call {time.perf_counter() - start:5.2f} s"
    if is_gpu:
        line += f"; MiB reserved (allocated): {resident} before, {_later_peaks(run, inputs)}"
    if package := sys.modules.get("torch_mlc"):
        line += f"; {package.counters()['kernels_compiled']} kernels compiled"
    print(line, flush=True)


def _start(name: str, backend: str, folder: str) -> subprocess.Popen[str]:
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache is.
    caches = {"TMPDIR": folder}
    # Inductor's modes would otherwise find each other's kernels.
    caches |= {variable: os.path.join(folder, name, backend, variable) for variable in _CACHES}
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
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, help="a repeat finds its cache")
    parser.add_argument("--only", metavar="BACKEND", help="in this process, with the usual caches")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.only:
        _measure(options.names[0], options.only, device)
        return 0
    with tempfile.TemporaryDirectory(prefix="mlc-startup-", ignore_cleanup_errors=True) as folder:
        cases = itertools.product(options.names, options.backends or _USUAL[device])
        processes = [_start(name, backend, folder) for name, backend in cases]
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
