"""The compiler's product: what to allocate, launch and call, as plain data with no MLIR in it.

Every value lives in a numbered slot. The arguments fill the first slots, and steps fill the rest.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_mlc.element_types import ELEMENT_TYPES
from torch_mlc.errors import CompileError
from torch_mlc.indexing import ZERO, Expr, Shape, Symbol, as_expr, linearize, product

ITEMSIZES = {each.dtype: each.bits // 8 for each in ELEMENT_TYPES}

# The widest access that a kernel makes. Torch's allocators align to more than this.
FULL_ALIGNMENT = 16

# cuBLAS picks its fastest kernels only for operands that are aligned to this.
ARENA_ALIGNMENT = 256

MAX_PERSISTENT_BLOCKS = 512

# The bits that a CPU kernel sets in its status.
FAULT_BITS = {"index": 1, "division": 2}

# A library function whose name starts so calls its first argument. The rest says what that is.
PYTHON = "python."


def persistent_blocks(processors: int, step: int) -> int:
    """One for each SM, as a multiple of `step`."""
    return max(min(processors, MAX_PERSISTENT_BLOCKS) // step, 1) * step


@dataclass(frozen=True)
class TensorSpec:
    """How a tensor lies in memory. Sizes and strides count elements, and alignment bytes."""

    dtype: str
    shape: Shape
    strides: Shape
    alignment: int = FULL_ALIGNMENT

    @property
    def span(self) -> Expr:
        """The elements from the first to the last, with any gaps between them."""
        if product(self.shape) == 0:
            return ZERO
        return linearize(tuple(size - 1 for size in self.shape), self.strides) + 1

    @property
    def bytes(self) -> Expr:
        return self.span * ITEMSIZES[self.dtype]


@dataclass(frozen=True)
class TensorMap:
    """A strided tensor that starts `offset` elements into one of a kernel's arguments, and the
    `box` that TMA takes from it at once. Axes are innermost first."""

    argument: int
    item_bytes: int
    offset: int
    sizes: tuple[Expr | int, ...]
    strides: tuple[Expr | int, ...]
    box: tuple[int, ...]
    rounds_to_tf32: bool = False

    @property
    def is_symbolic(self) -> bool:
        return any(as_expr(size).leaves for size in (*self.sizes, *self.strides))


@dataclass(frozen=True)
class Kernel:
    """Machine code: a cubin, a host object file, or the `gpu` level as text for the simulator.
    A kernel that `overlaps` may start early, since it waits for the one before it by itself."""

    name: str
    binary: bytes
    blocks: Expr
    threads: int
    overlaps: bool = False
    shared_bytes: int = 0
    """The shared memory that a launch must ask for."""
    tensor_maps: tuple[TensorMap, ...] = ()
    """What a launch must encode, and pass after all other arguments."""
    alternatives: "tuple[Kernel, ...]" = ()
    """The same kernel under other schedules. A call takes whichever has the least `cost`."""
    cost: Expr = ZERO
    """On a CPU it counts additions, and is zero if one thread must run all blocks in order."""
    persistent: int = 0
    """Unless zero, any multiple of so many blocks will do, up to `MAX_PERSISTENT_BLOCKS`. They
    share out the tiles among themselves, and are best as many as there are SMs."""


@dataclass(frozen=True)
class Launch:
    """Allocates `outputs`, then runs a kernel on the operands, the outputs and the sizes.
    `nodes` has, for each output, the position of the traced node whose value it is, if any."""

    kernel: Kernel
    operands: tuple[int, ...]
    outputs: tuple[tuple[int, TensorSpec], ...]
    torch_ops: tuple[str, ...]
    sources: tuple[str, ...]
    nodes: tuple[int | None, ...] = ()
    refusals: tuple[str, ...] = ()
    """Why the kernel did not join those that it reads from, each as `kernel: reason`."""
    in_place: tuple[tuple[int, int], ...] = ()
    """Large results, each with an operand that it could be written over, were that dead."""
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class LibraryCall:
    """Calls a function that we did not generate. In `arguments` and `keywords`, a dictionary of
    one entry stands for an operand or a torch constant. An expression is a size.
    An output with no spec is opaque.
    A call that `borrows` keeps no operand, and gives new memory or, if it `mutates`, its first."""

    function: str
    arguments: list[Any]
    keywords: dict[str, Any]
    operands: tuple[int, ...]
    outputs: tuple[tuple[int, TensorSpec | None], ...]
    reason: str
    sources: tuple[str, ...]
    borrows: bool = False
    mutates: bool = False
    node: int | None = None
    """The position of the traced node that it stands for."""
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Alias:
    """Sees the memory of its one operand through other sizes and strides."""

    operands: tuple[int]
    outputs: tuple[tuple[int, TensorSpec]]
    offset: Expr


@dataclass(frozen=True)
class Constant:
    """A dense tensor that the IR spelled out."""

    outputs: tuple[tuple[int, TensorSpec]]
    data: bytes
    operands: tuple[()] = ()


@dataclass(frozen=True)
class Place:
    """Where a step's output lives: `offset` bytes into the arena, `over` the dead value in
    another slot, in a `region` of the arena that is as large as its largest tensor, or else in
    memory of its own that nothing outside the plan sees. With both `over` and `offset`, it is that
    far into one of the plan's packs."""

    slot: int
    offset: int | None = None
    over: int | None = None
    region: int | None = None

    @property
    def is_in_arena(self) -> bool:
        return self.over is None and (self.offset, self.region) != (None, None)


class SizeSource(NamedTuple):
    """The `axis` of the argument at `position` is `scale` times the symbol."""

    symbol: Symbol
    position: int
    axis: int
    scale: int


Step = Launch | LibraryCall | Alias | Constant


@dataclass(frozen=True)
class Plan:
    """`arguments` has no entry for the symbolic sizes, which are given apart or read from shapes.
    `written` lists the arguments that kernels overwrite."""

    target: str
    size_count: int
    arguments: tuple[TensorSpec | None, ...]
    written: tuple[int, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    places: tuple[Place, ...] = ()
    arena_bytes: int = 0
    released: tuple[int, ...] = ()
    """The arguments that a run takes out of the caller's list, to free each after its last use."""
    donated: tuple[int, ...] = ()
    """Those of them that a kernel writes over. A run copies any that another owner has."""
    guarded: tuple[int, ...] = ()
    """The arguments whose strides the caller checks, so that a replay need not."""
    packs: tuple[tuple[int, TensorSpec], ...] = ()
    """Results that a run allocates at its start, and whose parts several steps write."""
    may_replay: bool = True
    """Whether a GPU may record the whole plan, and so keep its intermediates between calls."""
    wants_fixed: tuple[int, ...] = ()
    """The symbolic sizes for which a plan for each value would be far faster."""

    def size_source(self, number: int) -> SizeSource:
        """The first dimension of an argument that tells this symbolic size."""
        for position, spec in enumerate(self.arguments):
            for axis, extent in enumerate(spec.shape if spec else ()):
                match [*extent.terms.items()]:
                    case [((Symbol() as symbol,), scale)] if symbol.position == number:
                        return SizeSource(symbol, position, axis, scale)
        raise CompileError(f"the size s{number} is no dimension of any argument")
