"""Writes the small saved model by which the tests hold a format version to its promise.

    python -m tools.make_format_fixture

Run it once for each new version. It never replaces the file of an earlier one.
"""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_mlc
from torch_mlc.saved.container import VERSION


class _Model(nn.Module):
    """Has a weight, a library call, an alias, a call to libm, a write and a symbolic size."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.arange(12.0).view(3, 4) / 8)

    def forward(self, x: Tensor, total: Tensor) -> dict[str, Tensor]:
        hidden = nn.functional.linear(x, self.weight).tanh()
        total.add_(hidden.sum(0))
        return {"shares": hidden.softmax(0).bfloat16()}


def main() -> None:
    path = Path(__file__).parents[1] / "test" / "Inputs" / f"version-{VERSION}.mlc"
    if path.exists():
        raise SystemExit(f"error: {path} exists, and must stay as it is")
    os.environ["ATEN_CPU_CAPABILITY"] = "default"  # So that any x86-64 processor runs it.
    shapes = {"x": {0: torch.export.Dim("rows", max=1000)}}
    compiled = torch_mlc.compile(_Model(), (torch.ones(5, 4), torch.ones(3)), dynamic_shapes=shapes)
    compiled.save(path)


if __name__ == "__main__":
    main()
