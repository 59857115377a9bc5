"""Compiles a transformer block with torch-mlc: on the GPU if there is one, else on the CPU."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mlc


class Block(nn.Module):
    """Pre-norm causal self-attention, then a gated feed-forward network."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        scores = scores.masked_fill(position > position[:, None], -torch.inf)
        x = x + self.project((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        gate, up = self.expand(self.mlp_norm(x)).chunk(2, -1)
        return x + self.contract(functional.silu(gate) * up)


class WorkCounter(TorchDispatchMode):
    """Counts the ATen ops that eager runs, except for views, which launch nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name != "_unsafe_view":
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def milliseconds(model: Callable[[Tensor], Tensor], x: Tensor) -> float:
    turns = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(10):
            model(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        turns.append((time.perf_counter() - start) * 1000 / 10)
    return statistics.median(turns)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        place = torch.cuda.get_device_name()
        model = Block(width=1024, heads=16).to("cuda", torch.bfloat16)
        x = torch.randn(8, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    else:
        place = "the CPU"
        model, x = Block(width=256, heads=4), torch.randn(2, 128, 256)
    print(f"A transformer block on {place}; input {tuple(x.shape)}, {x.dtype}\n")

    with WorkCounter() as eager:
        expected = model(x)
    compiled = torch.compile(model, backend="mlc")
    start = time.perf_counter()
    result = compiled(x)
    first_call = time.perf_counter() - start
    report = torch_mlc.explain(model, (x,))
    exact = copy.deepcopy(model).double()(x.double())

    def error(value: Tensor, reference: Tensor) -> str:
        return f"{(value.double() - reference.double()).abs().max():.1e}"

    print(report, end="\n\n")
    ops = ", ".join(f"{count} {name}" for name, count in eager.counts.most_common())
    print(f"Before: {eager.counts.total()} kernels ({ops})")
    print(f"After:  {len(report.kernels)} kernels and {len(report.library_calls)} library calls")
    print(f"Error:  at most {error(result, expected)} against eager", end=" ")
    print(f"(against float64: eager {error(expected, exact)}, mlc {error(result, exact)})")
    print(
        f"Time:   eager {milliseconds(model, x):.3f} ms, mlc {milliseconds(compiled, x):.3f} ms",
        end=" ",
    )
    print(f"(first call {first_call:.1f} s)")


if __name__ == "__main__":
    main()
