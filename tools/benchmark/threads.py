"""Times a compute-bound kernel on the CPU with one thread, and with more.

python -m tools.benchmark.threads
"""

from functools import partial

import torch
from torch import Tensor

import torch_mlc

from .accuracy import Reference
from .measure import time_in_turns


def _program(x: Tensor) -> Tensor:
    for _ in range(4):
        x = x + (x.sin() + 2).log().tanh()
    return x


@torch.no_grad()
def main() -> None:
    inputs = [(torch.randn(1 << 19),) for _ in range(2)]
    compiled = torch_mlc.compile(_program, inputs[0])
    if not Reference(_program, inputs[0]).judge(compiled).matches:
        raise AssertionError("the kernel does not match eager")

    def with_threads(count: int, x: Tensor) -> Tensor:
        torch.set_num_threads(count)
        return compiled(x)

    counts = [1 << n for n in range(torch.get_num_threads().bit_length())]
    times = time_in_turns([partial(with_threads, count) for count in counts], inputs)
    for count, seconds in zip(counts, times, strict=True):
        print(f"threads: {count:<3} {seconds * 1e6:8.0f} µs {times[0] / seconds:5.2f}x")


if __name__ == "__main__":
    main()
