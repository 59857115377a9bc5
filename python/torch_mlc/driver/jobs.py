"""What a worker is asked, and what it answers. A job holds all that its result depends on."""

from dataclasses import dataclass

from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.schedule import Schedule
from torch_mlc.plan import Kernel, Plan, TensorSpec
from torch_mlc.targets.cubin import Resources
from torch_mlc.targets.description import Target

# Between stages, an error is about the request itself, such as a level that does not exist.
NO_STAGE = ""

Schedules = dict[str, Schedule | DotSchedule]
"""For the kernels, by name, that are not to have the default."""


@dataclass(frozen=True)
class Job:
    source: bytes
    """A module, as MLIR bytecode or text."""
    target: Target


@dataclass(frozen=True)
class SplitGraph(Job):
    """Lowers a graph to the `fused` level, and takes it apart into `Parts`."""


@dataclass(frozen=True)
class ListProblems(Job):
    """Gives the distinct problems that may be generated or called: a tuple of `OpenProblem`."""


@dataclass(frozen=True)
class WarmUp(Job):
    """Loads what a GPU's kernels need, while another worker is still fusing. It has no source."""


@dataclass(frozen=True)
class BuildKernel(Job):
    """Takes the module of one kernel to machine code: a tuple of `Kernel`."""


@dataclass(frozen=True)
class ListCandidates(Job):
    """Gives the `Candidates` for the module of one kernel."""


@dataclass(frozen=True)
class BuildTrial(Job):
    """Like `BuildKernel`, but the kernel accepts any input, and is only for timing."""


@dataclass(frozen=True)
class LinkPlan(Job):
    """Reads the `Plan` from the entry function."""

    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class PrintLevel(Job):
    level: str
    schedules: Schedules


@dataclass(frozen=True)
class DumpLevels(Job):
    folder: str
    schedules: Schedules


@dataclass(frozen=True)
class PrintSource(Job):
    """Gives the module as it is, as text with locations."""


@dataclass(frozen=True)
class InspectGraph(Job):
    """Gives `GraphDetails`."""

    schedules: Schedules


@dataclass(frozen=True)
class InspectKernel(Job):
    """Gives the `KernelDetails` of the module of one kernel, for these symbolic sizes."""

    sizes: tuple[int, ...]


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
class Candidates:
    """A kernel under each of several schedules, the default first."""

    name: str
    buffers: tuple[TensorSpec, ...]
    stored: tuple[int, ...]
    """The positions of the buffers that it writes."""
    schedules: tuple[Schedule | DotSchedule, ...]
    parts: tuple[KernelPart, ...]

    @property
    def is_matmul(self) -> bool:
        """Whether the kernel is a matmul."""
        return isinstance(self.schedules[0], DotSchedule)


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    is_final: bool
    """Whether `BuildKernel` would give the same."""


@dataclass(frozen=True)
class OpenProblem:
    name: str
    """Its key in `mlc.library_calls`."""
    is_generated: bool
    """By the heuristic."""
    is_approximate: bool
    """Whether it is in half precision or TF32."""
    is_unproven: bool = False
    """Whether the heuristic leaves it to the library only for want of a timing."""


@dataclass(frozen=True)
class GraphDetails:
    """`levels` has the text of each, and `seconds` the time of each pass."""

    levels: dict[str, str]
    seconds: dict[str, float]
    kernels: tuple[KernelPart, ...]


@dataclass(frozen=True)
class KernelDetails:
    name: str
    schedule: Schedule | DotSchedule
    levels: dict[str, str]
    seconds: dict[str, float]
    bytes_moved: int
    operations: int
    resources: Resources | None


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
    result: (
        Parts
        | Candidates
        | Trial
        | GraphDetails
        | KernelDetails
        | tuple[Kernel, ...]
        | tuple[OpenProblem, ...]
        | Plan
        | str
        | None
    )


@dataclass(frozen=True)
class Failed:
    message: str
    location: str = ""
    details: str = ""
    """A traceback, or what a dead worker printed."""


Message = Job | Ready | Stage | Done | Failed
