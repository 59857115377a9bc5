"""What `torch_mlc.explain` returns: the steps of a plan, in the user's terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from torch_mlc.library_functions import reasons_not_captured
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
    steps: tuple[KernelReport | LibraryCallReport, ...]
    """In the order in which they run."""
    recompiles: tuple[RecompileReport, ...] = ()
    """Those of the same function, so far in this process."""

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def library_calls(self) -> list[LibraryCallReport]:
        return [step for step in self.steps if isinstance(step, LibraryCallReport)]

    def __str__(self) -> str:
        return "\n".join([*self._lines(), *map(str, self.recompiles)])

    def _lines(self) -> Iterator[str]:
        kernels = _counted(len(self.kernels), "kernel")
        distinct = len({kernel.name for kernel in self.kernels})
        if distinct < len(self.kernels):
            kernels += f" ({distinct} distinct)"
        yield f"{kernels} and {_counted(len(self.library_calls), 'library call')} for {self.target}"
        for number, step in enumerate(self.steps, 1):
            if isinstance(step, KernelReport):
                yield f"{number:4}. kernel {step.name}"
                yield f"        fuses {', '.join(step.torch_ops) or 'a copy'}"
                for refusal in step.refusals:
                    yield f"        apart from a kernel that it reads, because {refusal}"
            else:
                yield f"{number:4}. library call {step.op}"
                yield f"        because {step.reason}"
                if step.not_captured:
                    yield f"        runs between CUDA graphs, because {step.not_captured}"
            places = sorted(source.rpartition(":")[::2] for source in step.sources)
            for file, lines in groupby(places, key=lambda place: place[0]):
                numbers = sorted({line for _, line in lines}, key=lambda line: (len(line), line))
                yield f"        from {file}:{', '.join(numbers)}"
            for name, graph in step.graphs if isinstance(step, LibraryCallReport) else ():
                yield from (f"        {line}" for line in f"{name}: {graph}".splitlines())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def report_of(plan: Plan, graphs: Mapping[int, tuple[str, Report]] | None = None) -> Report:
    """`graphs` has the arguments that are compiled graphs, by their slots."""
    steps: list[KernelReport | LibraryCallReport] = []
    target = find_target(plan.target)
    refused = reasons_not_captured(plan) if target.is_gpu and not target.simulated else {}
    for number, step in enumerate(plan.steps):
        if isinstance(step, Launch):
            steps.append(
                KernelReport(step.kernel.name, step.torch_ops, step.sources, step.refusals)
            )
        elif isinstance(step, LibraryCall):
            name, why_not = step.function.removeprefix(PYTHON), refused.get(number)
            called = tuple(graphs[slot] for slot in step.operands if graphs and slot in graphs)
            steps.append(LibraryCallReport(name, step.reason, step.sources, why_not, called))
    return Report(plan.target, tuple(steps))
