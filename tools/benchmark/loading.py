"""Saves a model in a process that sees no GPU, and measures it once loaded on the GPU.

python -m tools.benchmark.loading gpt2_b1
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from .accuracy import Reference
from .measure import compile_with, time_in_turns
from .workloads import WORKLOADS, Arguments, Scale, Workload

_MODEL, _INPUTS = "model.mlc", "inputs.pt"


def _build(options: argparse.Namespace) -> tuple[Workload, list[Arguments]]:
    """On the CPU and from one seed, so that every process has the same weights."""
    torch.manual_seed(0)
    workload = WORKLOADS[options.name](options.scale)
    return workload, [workload.make_arguments(), workload.make_arguments()]


def _save(options: argparse.Namespace) -> None:
    import torch_mlc

    workload, inputs = _build(options)
    compiled = torch_mlc.compile(workload.program, inputs[0], target=options.save_for)
    compiled.save(options.folder / _MODEL)
    torch.save(inputs[0], options.folder / _INPUTS)
    mebibytes = (options.folder / _MODEL).stat().st_size / (1 << 20)
    print(f"saved for {options.save_for}: {mebibytes:.1f} MiB")


def _load(options: argparse.Namespace) -> None:
    """The first call is timed apart, since it also loads the libraries that the plan calls."""
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    start = time.perf_counter()
    import torch_mlc

    loaded = torch_mlc.load(options.folder / _MODEL)
    wait()
    load = time.perf_counter() - start
    arguments = torch.load(options.folder / _INPUTS, options.device)
    start = time.perf_counter()
    loaded(*arguments)
    wait()
    first_call = time.perf_counter() - start
    print(f"after importing torch: load {load:.2f} s, first call {first_call:.2f} s")


def _compare(options: argparse.Namespace, folder: Path) -> bool:
    import torch_mlc

    workload, inputs = _build(options)
    inputs = [tuple(x.to(options.device) for x in arguments) for arguments in inputs]
    if isinstance(workload.program, nn.Module):
        workload.program.to(options.device)
    reference, loaded = Reference(workload.program, inputs[1]), torch_mlc.load(folder / _MODEL)
    first = reference.judge(loaded)
    compiled = compile_with("mlc-direct", workload.program, inputs[0])
    theirs, ours = time_in_turns([compiled, loaded], inputs)
    # By now a call may take another path, such as a graph replay.
    matches = first.matches and reference.judge(loaded).matches
    print(f"{'matches' if matches else 'DIFFERS FROM'} eager: error {first.error:.1e}")
    times = f"loaded {1e6 * ours:.1f} µs, compiled here {1e6 * theirs:.1f} µs"
    print(f"a call: {times}, ratio {ours / theirs:.3f}")
    return matches


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark.loading",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--scale", type=Scale, choices=[*Scale], help="default: the device's")
    # With these it runs one step, in a process of its own.
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--save-for", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.scale = options.scale or (Scale.FULL if options.device == "cuda" else Scale.CPU)
    if options.folder:
        (_save if options.save_for else _load)(options)
        return 0
    target = "cpu"
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU: try --device cpu")
        target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory(prefix="mlc-loading-") as folder:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--folder", folder]
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*command, "--save-for", target], env=no_gpu, check=True)
        subprocess.run(command, check=True)
        return 0 if _compare(options, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
