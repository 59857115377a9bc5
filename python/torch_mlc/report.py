"""What `torch_mlc.explain` returns: the steps of a plan, in the user's terms."""

import html
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from pathlib import Path

from torch_mlc.advice import advice_for
from torch_mlc.capture_rules import reasons_for_cuts
from torch_mlc.plan import PYTHON, Launch, LibraryCall, Plan, TensorSpec
from torch_mlc.targets.description import find_target


@dataclass(frozen=True)
class KernelReport:
    """One launch of a generated kernel."""

    name: str
    torch_ops: tuple[str, ...]
    sources: tuple[str, ...]
    refusals: tuple[str, ...] = ()
    """Why the kernel was not fused with those that it reads from, each as `kernel: reason`."""
    seconds: float | None = None
    """With `profile`, its measured time."""
    modules: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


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
    modules: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        return advice_for(self.reason)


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
    def library_calls_by_reason(self) -> dict[str, list[LibraryCallReport]]:
        """The reason with the most time first, or else that with the most calls."""
        groups = defaultdict(list)
        for call in self.library_calls:
            groups[call.reason].append(call)
        ranked = sorted(groups.values(), key=lambda own: -sum(c.seconds or 1e-9 for c in own))
        return {calls[0].reason: calls for calls in ranked}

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
        if cuts := sum(bool(call.not_captured) for call in self.library_calls):
            yield f"  {_counted(cuts, 'cut')} in the CUDA graph"
        for reason, calls in self.library_calls_by_reason.items():
            yield f"  {with_counts(call.op for call in calls)}: because {reason}"
            yield f"    remedy: {calls[0].advice}"
        for number, step in enumerate(self.steps, 1):
            if isinstance(step, GraphBreakReport):
                yield f"{number:4}. graph break"
                yield f"        because {step.reason}"
            elif isinstance(step, KernelReport):
                yield f"{number:4}. kernel {step.name}{_timed(step.seconds)}"
                yield from _placed(step)
                yield f"        fuses {', '.join(step.torch_ops) or 'a copy'}"
                for other, _, reason in (refusal.partition(": ") for refusal in step.refusals):
                    yield f"        apart from {other}, because {reason}"
            else:
                yield f"{number:4}. library call {step.op}{_timed(step.seconds)}"
                yield from _placed(step)
                yield f"        because {step.reason}"
                if step.not_captured:
                    yield f"        cut: it runs between CUDA graphs, because {step.not_captured}"
            places = sorted(source.rpartition(":")[::2] for source in step.sources)
            for file, lines in groupby(places, key=lambda place: place[0]):
                numbers = sorted({line for _, line in lines}, key=lambda line: (len(line), line))
                yield f"        from {file}:{', '.join(numbers)}"
            for name, graph in step.graphs if isinstance(step, LibraryCallReport) else ():
                yield from (f"        {line}" for line in f"{name}: {graph}".splitlines())


def _placed(step: KernelReport | LibraryCallReport) -> Iterator[str]:
    if step.modules:
        yield f"        in {abridged(step.modules)}"
    reads, writes = (with_counts(tensors) or "nothing" for tensors in (step.reads, step.writes))
    yield f"        {reads} -> {writes}"


def abridged(modules: Sequence[str]) -> str:
    """Such as `layers.0.mlp.{up, act}`. A module is left out if one inside it is named."""
    inner = [m.split(".") for m in modules if not any(o.startswith(f"{m}.") for o in modules)]
    shared = [step[0] for step in takewhile(lambda s: len({*s}) == 1, zip(*inner, strict=False))]
    rests = ", ".join(".".join(path[len(shared) :]) for path in inner)
    return ".".join([*shared, *[f"{{{rests}}}"] * (len(inner) > 1)]) if shared else rests


def with_counts(items: Iterable[str]) -> str:
    return ", ".join(f"{n} x {item}" if n > 1 else item for item, n in Counter(items).items())


def describe_tensor(dtype: str, shape: Iterable[int]) -> str:
    return f"{dtype}{[*shape]}"


def describe_spec(spec: TensorSpec | None, sizes: Sequence[int] | None) -> str:
    """With no `sizes`, symbolic ones have their hints."""
    if spec is None:
        return "an object"
    return describe_tensor(spec.dtype, (n.evaluate(sizes) if sizes else n.hint for n in spec.shape))


def _timed(seconds: float | None) -> str:
    return "" if seconds is None else f": {1e6 * seconds:.1f} µs"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def report_of(
    plan: Plan,
    graphs: Mapping[int, tuple[str, Report]] | None = None,
    seconds: Sequence[float] = (),
    sizes: Sequence[int] | None = None,
) -> Report:
    """`graphs` has the arguments that are compiled graphs, by their slots. `seconds` has the time
    of each of the plan's steps, or is empty."""
    steps: list[KernelReport | LibraryCallReport] = []
    target = find_target(plan.target)
    refused = reasons_for_cuts(plan) if target.is_gpu and not target.simulated else {}
    specs = dict([*enumerate(plan.arguments), *plan.packs])
    for number, step in enumerate(plan.steps):
        specs.update(step.outputs)
        if not isinstance(step, Launch | LibraryCall):
            continue
        reads, writes = (
            tuple(describe_spec(specs[slot], sizes) for slot in slots)
            for slots in (step.operands, [slot for slot, spec in step.outputs if spec])
        )
        facts = seconds[number] if seconds else None, step.modules, reads, writes
        if isinstance(step, Launch):
            name = step.kernel.name
            steps.append(KernelReport(name, step.torch_ops, step.sources, step.refusals, *facts))
        else:
            name, why_not = step.function.removeprefix(PYTHON), refused.get(number)
            called = tuple(graphs[slot] for slot in step.operands if graphs and slot in graphs)
            steps.append(
                LibraryCallReport(name, step.reason, step.sources, why_not, called, *facts)
            )
    return Report(plan.target, tuple(steps))
