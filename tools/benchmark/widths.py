"""Times four kernels over a range of row widths, and plots their share of copy bandwidth.

python -m tools.benchmark.widths --json widths.json
python -m tools.benchmark.widths --from-json widths.json --plot docs/widths.svg
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import torch_mlc

from .accuracy import Reference
from .measure import copy_bytes_per_second
from .plot import Point, draw
from .turns import Turn, in_turns
from .workloads import Scale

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
def _measure(name: str, dtype: str, turn: Turn) -> list[Point]:
    program, ready = PROGRAMS[name], []
    memory = torch.randn(
        _INPUT_BYTES // getattr(torch, dtype).itemsize + max(WIDTHS), device="cuda"
    )
    memory = memory.to(getattr(torch, dtype))
    for width in WIDTHS:
        x = memory[: len(memory) // width * width].view(-1, width)
        arguments = (x, *(torch.randn_like(x[0]) for _ in range(2)))
        ready.append((width, torch_mlc.compile(program, arguments), arguments))
    points = []
    with turn.take():
        copy_rate = copy_bytes_per_second("cuda", Scale.FULL)
        for width, compiled, arguments in ready:
            if not Reference(program, arguments).judge(compiled).matches:
                raise AssertionError(f"{name} of {dtype} is wrong at width {width}")
            moved = arguments[0].nbytes + compiled(*arguments).nbytes
            share = moved / _seconds(compiled, arguments) / copy_rate
            points.append(Point(name, dtype, width, round(100 * share)))
    return points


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
        cases = [(name, dtype) for name in PROGRAMS for dtype in DTYPES]
        points = [point for found in in_turns(_measure, cases) for point in found]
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
