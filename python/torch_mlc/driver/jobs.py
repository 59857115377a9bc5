"""What a worker is asked, and what it answers. A job holds all that its result depends on."""

from dataclasses import dataclass

from torch_mlc.plan import Kernel, Plan
from torch_mlc.targets.description import Target

# Between stages, an error is about the request itself, such as a level that does not exist.
NO_STAGE = ""


@dataclass(frozen=True)
class Job:
    source: bytes
    """A module, as MLIR bytecode or text."""
    target: Target


@dataclass(frozen=True)
class SplitGraph(Job):
    """Lowers a graph to the `fused` level, and takes it apart into `Parts`."""


@dataclass(frozen=True)
class BuildKernel(Job):
    """Takes the module of one kernel to machine code: a tuple of `Kernel`."""


@dataclass(frozen=True)
class LinkPlan(Job):
    """Reads the `Plan` from the entry function."""

    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class PrintLevel(Job):
    level: str


@dataclass(frozen=True)
class DumpLevels(Job):
    folder: str


@dataclass(frozen=True)
class PrintSource(Job):
    """Gives the module as it is, as text with locations."""


@dataclass(frozen=True)
class KernelPart:
    source: bytes
    digest: str
    """Of the module without its locations, which only error messages use."""


@dataclass(frozen=True)
class Parts:
    entry: bytes
    """The module, with each kernel only declared."""
    kernels: tuple[KernelPart, ...]


@dataclass(frozen=True)
class Ready:
    """A worker's first message."""

    fingerprint: str


@dataclass(frozen=True)
class Stage:
    """What to blame if the worker dies before its next message."""

    name: str


@dataclass(frozen=True)
class Done:
    result: Parts | tuple[Kernel, ...] | Plan | str | None


@dataclass(frozen=True)
class Failed:
    message: str
    location: str = ""
    details: str = ""
    """A traceback, or what a dead worker printed."""


Message = Job | Ready | Stage | Done | Failed
