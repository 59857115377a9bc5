"""Times four kernels over a range of row widths, and plots their share of copy bandwidth.

python -m tools.benchmark.widths --json widths.json
python -m tools.benchmark.widths --from-json widths.json --plot docs/widths.svg
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_mlc

from .accuracy import Reference
from .plot import Point, draw

WIDTHS = (
    *(16, 17, 33, 64, 100, 127, 256, 333, 768, 1001, 2048, 3001, 4096, 5120, 8192, 12289),
    *(16384, 20000, 32768, 50257, 65536, 100003, 131072, 200001, 262144),
)
PROGRAMS: dict[str, Callable[..., Tensor]] = {
    "softmax": lambda x, w, b: x.softmax(-1),
    "layer norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "sum": lambda x, w, b: x.sum(-1),
    "x * w + b": lambda x, w, b: x * w + b,
}
DTYPES = ("float32", "float16", "bfloat16")
_INPUT_BYTES = 1 << 28


def _seconds(run: Callable[..., object], arguments: Sequence[Tensor]) -> float:
    """The input is five times the cache, so calls in a row do not help each other."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(4):
        run(*arguments)
    start.record()
    for _ in range(12):
        run(*arguments)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 12e3


@torch.no_grad()
def _measure(name: str, dtype: str, compiled_all: Any, turn: Any) -> list[Point]:
    """Processes compile side by side, and then take turns on the GPU."""
    program, ready = PROGRAMS[name], []
    memory = torch.randn(
        _INPUT_BYTES // getattr(torch, dtype).itemsize + max(WIDTHS), device="cuda"
    )
    memory = memory.to(getattr(torch, dtype))
    try:
        for width in WIDTHS:
            x = memory[: len(memory) // width * width].view(-1, width)
            arguments = (x, *(torch.randn_like(x[0]) for _ in range(2)))
            ready.append((width, torch_mlc.compile(program, arguments), arguments))
    finally:
        compiled_all.wait()
    points = []
    with turn:
        copy_rate = 2 * memory.nbytes / _seconds(torch.empty_like(memory).copy_, [memory])
        for width, compiled, arguments in ready:
            if not Reference(program, arguments).judge(compiled).matches:
                raise AssertionError(f"{name} of {dtype} is wrong at width {width}")
            moved = arguments[0].nbytes + compiled(*arguments).nbytes
            share = moved / _seconds(compiled, arguments) / copy_rate
            points.append(Point(name, dtype, width, round(100 * share)))
        torch.cuda.empty_cache()
    return points


def _measure_all() -> list[Point]:
    context = multiprocessing.get_context("spawn")
    cases = [(name, dtype) for name in PROGRAMS for dtype in DTYPES]
    with context.Manager() as manager, context.Pool(len(cases)) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        lists = pool.starmap(_measure, [(*case, *shared) for case in cases], chunksize=1)
    return [point for points in lists for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark.widths",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", type=Path, help="save the points here")
    parser.add_argument("--from-json", type=Path, help="read points; measure nothing")
    parser.add_argument("--plot", type=Path, help="write an SVG file")
    options = parser.parse_args()
    if options.from_json:
        points = [Point(*fields) for fields in json.loads(options.from_json.read_text())]
    elif torch.cuda.is_available():
        points = _measure_all()
    else:
        parser.error("torch finds no GPU")
    if options.json:
        options.json.write_text(json.dumps(points))
    if options.plot:
        options.plot.write_text(draw(points), encoding="utf-8")
    for case in dict.fromkeys(point[:2] for point in points):
        print(*case, *(f"{p.width}:{p.percent}" for p in points if p[:2] == case))


if __name__ == "__main__":
    main()
