"""What `torch_mlc.explain` returns: the steps of a plan, in the user's terms."""

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from torch_mlc.capture_rules import reasons_not_captured
from torch_mlc.plan import PYTHON, Launch, LibraryCall, Plan
from torch_mlc.targets.description import find_target


@dataclass(frozen=True)
class KernelReport:
    """One launch of a generated kernel."""

    name: str
    torch_ops: tuple[str, ...]
    sources: tuple[str, ...]
    refusals: tuple[str, ...] = ()
    """Why the kernel was not fused with those that it reads from."""
    seconds: float | None = None
    """With `profile`, its measured time."""


@dataclass(frozen=True)
class LibraryCallReport:
    """One op that is left to PyTorch, and why."""

    op: str
    reason: str
    sources: tuple[str, ...]
    not_captured: str | None = None
    """On a GPU, why the call cannot be part of a CUDA graph."""
    graphs: "tuple[tuple[str, Report], ...]" = ()
    """The compiled graphs that it calls, such as the branches of `torch.cond`, with their names."""
    seconds: float | None = None


@dataclass(frozen=True)
class GraphBreakReport:
    """Where Python runs between two graphs, and why."""

    reason: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class RecompileReport:
    """One time that a function was compiled again."""

    function: str
    cause: str

    def __str__(self) -> str:
        return f"{self.function} was compiled again, because {self.cause}"


@dataclass(frozen=True)
class Report:
    target: str
    steps: tuple[KernelReport | LibraryCallReport | GraphBreakReport, ...]
    """In the order in which they run."""
    recompiles: tuple[RecompileReport, ...] = ()
    """Those of the same function, so far in this process."""
    backward: "Report | None" = None
    """That of the backward pass, if it was asked for."""
    _page: Callable[[], str] | None = field(default=None, repr=False, compare=False)

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def library_calls(self) -> list[LibraryCallReport]:
        return [step for step in self.steps if isinstance(step, LibraryCallReport)]

    @property
    def graph_breaks(self) -> list[GraphBreakReport]:
        return [step for step in self.steps if isinstance(step, GraphBreakReport)]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs nothing else. Making it compiles the graph once more."""
        if self._page is None:
            raise ValueError("only a report that torch_mlc.explain returned has a page")
        Path(path).write_text(self._page(), encoding="utf-8")

    def _repr_html_(self) -> str | None:
        """For notebooks. The frame keeps the page's styles and script to itself."""
        size = "width: 100%; height: 720px; border: 0"
        page = html.escape(self._page()) if self._page else None
        return page and f'<iframe sandbox="allow-scripts" style="{size}" srcdoc="{page}"></iframe>'

    def __str__(self) -> str:
        backward = [f"backward pass: {self.backward}"] if self.backward else []
        return "\n".join([*self._lines(), *backward, *map(str, self.recompiles)])

    def _lines(self) -> Iterator[str]:
        kernels = _counted(len(self.kernels), "kernel")
        distinct = len({kernel.name for kernel in self.kernels})
        if distinct < len(self.kernels):
            kernels += f" ({distinct} distinct)"
        yield f"{kernels} and {_counted(len(self.library_calls), 'library call')} for {self.target}"
        for number, step in enumerate(self.steps, 1):
            if isinstance(step, GraphBreakReport):
                yield f"{number:4}. graph break"
                yield f"        because {step.reason}"
            elif isinstance(step, KernelReport):
                yield f"{number:4}. kernel {step.name}{_timed(step.seconds)}"
                yield f"        fuses {', '.join(step.torch_ops) or 'a copy'}"
                for refusal in step.refusals:
                    yield f"        apart from a kernel that it reads, because {refusal}"
            else:
                yield f"{number:4}. library call {step.op}{_timed(step.seconds)}"
                yield f"        because {step.reason}"
                if step.not_captured:
                    yield f"        runs between CUDA graphs, because {step.not_captured}"
            places = sorted(source.rpartition(":")[::2] for source in step.sources)
            for file, lines in groupby(places, key=lambda place: place[0]):
                numbers = sorted({line for _, line in lines}, key=lambda line: (len(line), line))
                yield f"        from {file}:{', '.join(numbers)}"
            for name, graph in step.graphs if isinstance(step, LibraryCallReport) else ():
                yield from (f"        {line}" for line in f"{name}: {graph}".splitlines())


def _timed(seconds: float | None) -> str:
    return "" if seconds is None else f": {1e6 * seconds:.1f} µs"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def report_of(
    plan: Plan,
    graphs: Mapping[int, tuple[str, Report]] | None = None,
    seconds: Sequence[float] = (),
) -> Report:
    """`graphs` has the arguments that are compiled graphs, by their slots. `seconds` has the time
    of each of the plan's steps, or is empty."""
    steps: list[KernelReport | LibraryCallReport] = []
    target = find_target(plan.target)
    refused = reasons_not_captured(plan) if target.is_gpu and not target.simulated else {}
    for number, step in enumerate(plan.steps):
        time = seconds[number] if seconds else None
        if isinstance(step, Launch):
            notes = step.torch_ops, step.sources, step.refusals
            steps.append(KernelReport(step.kernel.name, *notes, time))
        elif isinstance(step, LibraryCall):
            name, why_not = step.function.removeprefix(PYTHON), refused.get(number)
            called = tuple(graphs[slot] for slot in step.operands if graphs and slot in graphs)
            steps.append(LibraryCallReport(name, step.reason, step.sources, why_not, called, time))
    return Report(plan.target, tuple(steps))
