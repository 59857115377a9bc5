"""The parts of a module: its entry function, its kernels and its library functions.

The entry function calls kernels and library functions alike, and from fusion on it stays as it
is. Once a kernel is tiled its function is only a declaration, and its code lives in a nested
module named by `code_name`.
"""

from torch_mlir import ir

from torch_mlc.errors import CompileError
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.rewriting import body, integers, operations

AHEAD = "mlc.ahead"
APART = "mlc.apart"
BLOCKS = "mlc.blocks"
BYPASSES = "mlc.bypasses"
COST = "mlc.cost"
DOT_SCHEDULE = "mlc.dot_schedule"
EARLY = "mlc.early"
HARDWARE = "mlc.hardware"
DOMAIN = "mlc.domain"
BAND_ROWS = 64
"""Those that `mlc.band_sums` adds up: a warpgroup's."""
HOLDS_BACK = "mlc.holds_back"
INDEPENDENT = "mlc.independent"
JAM = "mlc.jam"
LIBRARY = "mlc.library"
LIBRARY_CALLS = "mlc.library_calls"
NODES = "mlc.nodes"
ORDER = "mlc.order"
OUTPUTS = "mlc.outputs"
OVERLAPS = "mlc.overlaps"
PARTIAL = "mlc.partial"  # Of a kernel that leaves some of its outputs undefined.
PERSISTENT = "mlc.persistent"
RECOMPUTED = "mlc.recomputed"  # Of a contraction that is cheaper to compute again than to store.
REFUSALS = "mlc.refusals"
RUN = "mlc.run"
SCHEDULE = "mlc.schedule"
SETTLED = "mlc.settled"
SHARED_BYTES = "mlc.shared_bytes"
TARGET = "mlc.target"
THREADS = "mlc.threads"
TIED = "mlc.tied"
TRUSTED = "mlc.trusted"  # Of a gather whose indices are known to be in range.
WANTS_FIXED = "mlc.wants_fixed"
WRITTEN = "mlc.written"


def symbol_name(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def functions(module: ir.Module) -> dict[str, ir.Operation]:
    return {symbol_name(op): op for op in operations(module.body) if op.name == "func.func"}


def has_body(function: ir.Operation) -> bool:
    return len(function.regions[0].blocks) > 0


def entry_function(module: ir.Module) -> ir.Operation:
    """`@main`, or else the only public function."""
    defined = {name: op for name, op in functions(module).items() if has_body(op)}
    public = [op for op in defined.values() if "sym_visibility" not in op.attributes]
    if "main" not in defined and len(public) != 1:
        raise CompileError(
            f"expected a function @main or one public function, but found {len(public)}"
        )
    entry = defined["main"] if "main" in defined else public[0]
    if len(entry.regions[0].blocks) > 1:
        raise error_at(entry, "a function with branches is not supported")
    return entry


def fused_kernels(module: ir.Module) -> list[ir.Operation]:
    """The kernels that are not yet tiled."""
    return [op for op in functions(module).values() if DOMAIN in op.attributes and has_body(op)]


def code_name(kernel: str) -> str:
    return f"{kernel}_code"


def kernel_name(code: ir.Operation) -> str:
    return symbol_name(code).removesuffix("_code")


def code_modules(module: ir.Module) -> list[ir.Operation]:
    return [op for op in operations(module.body) if op.name in ("builtin.module", "gpu.module")]


def tile_programs(module: ir.Module, schedule: str = SCHEDULE) -> list[ir.Operation]:
    """Those with this kind of schedule: by default, those that multiply no matrices."""
    return [
        op
        for code in code_modules(module)
        for op in operations(body(code))
        if op.name == "func.func" and schedule in op.attributes
    ]


def size_arguments(function: ir.Operation) -> list[ir.Value]:
    """The arguments that the symbols `s0, s1, ...` stand for."""
    return [a for a in body(function).arguments if isinstance(a.type, ir.IndexType)]


def tied_operands(function: ir.Operation) -> tuple[int, ...]:
    """For each of a kernel's first results, the operand whose memory it takes over."""
    return integers(function.attributes.get(TIED, ()))


def callee_name(call: ir.Operation) -> str:
    return str(call.attributes["callee"].value)
