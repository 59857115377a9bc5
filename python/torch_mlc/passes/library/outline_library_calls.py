"""Carries out the choice of library calls."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.convolutions import CONVOLUTION_OPS
from torch_mlc.ir.library import REASON
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, erase_unused, operations
from torch_mlc.passes.library.attention_calls import AttentionCalls
from torch_mlc.passes.library.calls import Calls
from torch_mlc.passes.library.convolution_calls import call_convolution, call_filters_gradient
from torch_mlc.passes.library.matmul_calls import call_matmul, with_widening
from torch_mlc.passes.library.matmuls import Epilogue, Matmul, matmul_of
from torch_mlc.targets.description import Target

_PURE = (
    "linalg.generic",
    "mlc.view",
    *CONVOLUTION_OPS,
    "mlc.sdpa",
    "tensor.empty",
    "arith.constant",
)


@dataclass(frozen=True)
class OutlineLibraryCalls(TargetPass):
    """Replaces each op that has an `mlc.reason` by a call to ATen.

        %t = mlc.view(%w)                            %t = mlc.alias(%w)
        %s = contraction of %x, %t {mlc.reason}  ->  call @addmm(%b, %x, %t)
        truncf(%s + extf(%b))

    An operand that is a strided view of memory is passed as it lies, and any other is stored.
    Convolutions run channels-last. A large matmul in half precision is padded, or split in two,
    until its rows are aligned to 16 bytes.
    """

    name = "mlc-outline-library-calls"

    def run_for(self, module: ir.Module, target: Target) -> None:
        block = body(entry_function(module))
        marked = [op for op in operations(block) if REASON in op.attributes]
        if not marked:
            return
        calls = Calls(module, target)
        outliner = _Outliner(calls)
        last_ops = {end.owner.operation: op for op in marked for end in outliner.ends_of(op)}
        # In program order, so that a call can use what was stored for an earlier one.
        for last, op in [(each, last_ops[each]) for each in operations(block) if each in last_ops]:
            with ir.InsertionPoint(last), op.location:
                outliner.outline(op, last.result)
        erase_unused(block, _PURE)
        calls.drop_copies()


class _Outliner:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._attention = calls, AttentionCalls(calls)
        self._matmuls: dict[ir.Value, tuple[Matmul, Epilogue]] = {}
        self._replaced: dict[ir.Value, ir.Value] = {}

    def ends_of(self, op: ir.Operation) -> list[ir.Value]:
        """The values that calls will replace. A matmul's come after its bias and its rounding."""
        if not isinstance(op.attributes[REASON], ir.StringAttr):
            raise error_at(op, f"'{REASON}' must be a string")
        if op.name in (*CONVOLUTION_OPS, "mlc.sdpa"):
            return [op.result]
        if (matmul := matmul_of(op, self._calls.shapes)) is None:
            raise error_at(op, f"'{op.name}' has '{REASON}', but no library computes it")
        epilogues = [with_widening(self._calls, matmul, each) for each in matmul.epilogues]
        self._matmuls.update((each.end, (matmul, each)) for each in epilogues)
        return [each.end for each in epilogues]

    def outline(self, op: ir.Operation, end: ir.Value) -> None:
        reason = op.attributes[REASON].value
        if op.name == "mlc.convolution":
            result = call_convolution(self._calls, op, reason)
        elif op.name == "mlc.filters_gradient":
            result = call_filters_gradient(self._calls, op, reason)
        elif op.name == "mlc.sdpa":
            result = self._attention.call(op, reason)
        else:
            matmul, epilogue = self._matmuls[end]
            if isinstance(epilogue.addend, tuple):
                addend, place = epilogue.addend
                epilogue = epilogue._replace(addend=(self._replaced.get(addend, addend), place))
            result = call_matmul(self._calls, matmul, epilogue, reason)
        end.replace_all_uses_with(result)
        self._replaced[end] = result
