"""Small graphs that need no torch, and a way to run a script that compiles them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from torch_mlc.driver.worker import PROGRAM
from torch_mlc.targets.description import find_target

CPU = find_target("cpu")
FAULTY_PROGRAM = PROGRAM.replace("from torch_mlc", "import planted_faults\nfrom torch_mlc")

PRELUDE = f"""
import os, signal, sys, time
sys.path.append({str(Path(__file__).parent)!r})
from graphs import CPU, FAULTY_PROGRAM, graph
from torch_mlc.driver import worker
from torch_mlc.driver.build import COUNTERS, plan_for, start_early
from torch_mlc.driver.pool import POOL
"""


def graph(*sizes, file="model.py", line=1, op="sin", width=1 << 24):
    """One op on a tensor of each size. They are too wide to share a launch, so each is a kernel."""
    types = [f"tensor<{size}x{width}xf32>" for size in sizes]
    arguments = ", ".join(f"%x{i}: {type_}" for i, type_ in enumerate(types))
    body = "".join(
        f'  %y{i} = math.{op} %x{i} : {type_} loc("aten.{op}#{i}"("{file}":{line}:0))\n'
        for i, type_ in enumerate(types)
    )
    results, signature = ", ".join(f"%y{i}" for i in range(len(sizes))), ", ".join(types)
    end = f"  return {results} : {signature}\n"
    return f"func.func @main({arguments}) -> ({signature}) {{\n{body}{end}}}".encode()


def start_script(folder, code, environment=(), **options):
    script = folder / f"script_{os.urandom(4).hex()}.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, script], env=os.environ | dict(environment), **options)


def finish(process):
    """The output of a script, which must succeed and print nothing to standard error."""
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return output.strip()


def run_script(folder, code, environment=()):
    return finish(start_script(folder, code, environment))
