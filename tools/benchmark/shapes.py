"""Runs BERT over 50 batch sizes and lengths, and times three of them against fixed shapes.

python -m tools.benchmark.shapes
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_mlc

from .accuracy import Reference
from .measure import time_in_turns
from .workloads import WORKLOADS, Arguments, Scale

_Shape = tuple[int, int]
_NUMBERS = itertools.count()


def _tokens(shape: _Shape, device: str) -> Arguments:
    return (torch.randint(30000, shape, device=device),)


def _compiled(model: Callable[..., Tensor], **settings: Any) -> Callable[..., Tensor]:
    """Dynamo keeps what it learns with a function's code, so each backend gets its own copy."""

    def call(tokens: Tensor) -> Tensor:
        return model(tokens)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_NUMBERS)}")
    return torch.compile(call, fullgraph=True, **settings)


@torch.no_grad()
def compare(device: str, small: bool, count: int) -> Iterator[str]:
    with torch.device(device):
        model = WORKLOADS["bert_b1"](Scale.SMALL if small else Scale.FULL).program
    batches, lengths = (range(2, 5), range(2, 9)) if small else (range(2, 33), range(16, 513))
    shapes = random.Random(0).sample([(b, n) for b in batches for n in lengths], count)
    by_size = sorted(shapes, key=lambda shape: shape[0] * shape[1])
    runs = {"mlc": _compiled(model, backend="mlc")}
    runs |= {} if small else {"inductor": _compiled(model, dynamic=True)}
    for name, run in runs.items():
        before, start = len(torch_mlc.recompiles()), time.perf_counter()
        for shape in shapes:
            run(*_tokens(shape, device)).sum().item()
        compiles = f", in {1 + len(torch_mlc.recompiles()) - before} compiles" * (name == "mlc")
        yield f"{name}: {count} shapes take {time.perf_counter() - start:.1f} s{compiles}"
    for shape in (by_size[0], by_size[count // 2], by_size[-1]):
        inputs = [_tokens(shape, device), _tokens(shape, device)]
        timed = runs | {"mlc, fixed": _compiled(model, backend="mlc", dynamic=False)}
        reference = Reference(model, inputs[0])
        for name, run in timed.items():
            if not all(reference.judge(run).matches for _ in range(6)):
                raise AssertionError(f"{name} is wrong for the shape {shape}")
        times = zip(timed, time_in_turns([*timed.values()], inputs), strict=True)
        yield f"{shape}: " + "; ".join(f"{name} {1e6 * seconds:.0f} µs" for name, seconds in times)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark.shapes",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--small", action="store_true", help="a tiny model, without Inductor")
    small = parser.parse_args().small
    if not small and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for line in compare(device, small, 9 if small else 50):
        print(line, flush=True)


if __name__ == "__main__":
    main()
