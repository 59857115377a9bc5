"""Rewrites a tile program op by op into the code of one thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import between, extreme_range
from torch_mlc.indexing import Expr, as_expr, variable
from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import results_of
from torch_mlc.ir.module import size_arguments
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import attributes_of, body, operations, terminator
from torch_mlc.ir.symbols import size_symbols
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.accesses import Access
from torch_mlc.passes.distribution.indices import coarsest
from torch_mlc.passes.distribution.philox import random_words
from torch_mlc.passes.distribution.scans import running_totals
from torch_mlc.passes.distribution.thread import Thread

Combine = Callable[[Sequence[ir.Value], Sequence[ir.Value]], list[ir.Value]]
"""Applies a reduction's body to two sets of vectors, lane by lane."""

_CARRIED = 1 << 16


class Distributor(ABC):
    """What GPUs and CPUs share. A subclass says how threads cooperate and how a check fails."""

    access: type[Access]

    def __init__(self, thread: Thread, block_id: ir.Value) -> None:
        self.thread, self.values, self.block_id = thread, thread.values, block_id
        self._trips: list[Expr] = []  # Of each loop around the op at hand.

    @abstractmethod
    def combine_threads(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        """Reduces over the threads that share a row, and gives each the result."""

    @abstractmethod
    def exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        """The vector of the thread whose number differs in the bit `distance`."""

    @abstractmethod
    def redistribute(self, op: ir.Operation) -> ir.Value:
        """The result of an `mlc.convert_layout`."""

    def stash(self, op: ir.Operation) -> list[ir.Value]:
        """A thread with no better place keeps the vector itself."""
        return [self.values[op.operands[0]]]

    def unstash(self, op: ir.Operation) -> list[ir.Value]:
        return [self.values[op.operands[0]]]

    @abstractmethod
    def fail_if(self, failed: ir.Value, fault: str) -> None: ...

    def lower_program(self, program: ir.Operation, arguments: Sequence[ir.Value]) -> None:
        self._bind_arguments(program, arguments)
        self._lower_block(body(program))

    def _bind_arguments(self, program: ir.Operation, arguments: Sequence[ir.Value]) -> None:
        self.values.update(zip(body(program).arguments, arguments, strict=True))
        sizes = size_arguments(program)
        for size, symbol in zip(sizes, size_symbols(len(sizes)), strict=True):
            self.thread.exprs[size] = symbol
            self.thread.indices.define(symbol, self.values[size])

    def _lower_block(self, block: ir.Block) -> None:
        for op in operations(block)[:-1]:
            self.lower(op)

    def lower(self, op: ir.Operation) -> None:
        rule = _RULES.get(op.name, type(self)._elementwise)
        with op.location:
            self.values.update(zip(op.results, rule(self, op), strict=False))

    def _elementwise(self, op: ir.Operation) -> list[ir.Value]:
        is_tile = len(op.results) == 1 and isinstance(op.result.type, ir.RankedTensorType)
        if not op.name.startswith(("arith.", "math.")) or not is_tile:
            raise error_at(op, f"the op '{op.name}' is not supported in a tile program")
        operands = [self.values[operand] for operand in op.operands]
        type_ = self.thread.local_type(op.result.type)
        # Upstream gives an op on bf16 a marked rounding, which a marked widening would cancel.
        attributes = {} if op.name == "arith.extf" else attributes_of(op)
        return [builder.value(op.name, operands, type_, **attributes)]

    def _constant(self, op: ir.Operation) -> list[ir.Value]:
        number, type_ = op.attributes["value"], op.result.type
        if isinstance(type_, ir.IndexType):
            self.thread.exprs[op.result] = as_expr(number.value)
        elif isinstance(type_, ir.RankedTensorType):
            number = number.get_splat_value()
        return [builder.constant(self.thread.local_type(type_), number)]

    def _affine_apply(self, op: ir.Operation) -> list[ir.Value]:
        (self.thread.exprs[op.result],) = results_of(op, [*map(self.thread.expr, op.operands)])
        return []

    def _extreme(self, op: ir.Operation) -> list[ir.Value]:
        indices, candidates = (
            self.thread.indices,
            results_of(op, [*map(self.thread.expr, op.operands)]),
        )
        low, high = extreme_range(op.name, candidates)
        name = f"arith.{op.name.removeprefix('affine.')}si"
        width = 32 if all(max(-c.low, c.high) + abs(low) < 1 << 31 for c in candidates) else 64
        found = reduce(
            lambda left, right: builder.value(name, [left, right]),
            [indices.integer(candidate - low, width) for candidate in candidates],
        )
        self.thread.exprs[op.result] = between(f"extreme{len(self.thread.exprs)}", low, high)
        indices.define(
            self.thread.exprs[op.result], builder.cast("arith.index_cast", found, op.result.type)
        )
        return []

    def _thread_max(self, op: ir.Operation) -> list[ir.Value]:
        held, exprs = self.values[named(op).tile], self.thread.exprs
        numbers = [vectors.element_at(held, n) for n in range(vectors.length_of(held))]
        most = reduce(lambda left, right: builder.value("arith.maxsi", [left, right]), numbers)
        exprs[op.result] = variable(f"extreme{len(exprs)}", op.attributes["limit"].value + 1)
        index = builder.cast("arith.index_cast", most, op.result.type)
        self.thread.indices.define(exprs[op.result], index)
        return []

    def _block_id(self, op: ir.Operation) -> list[ir.Value]:
        block = self.thread.exprs[op.result] = variable("block", self.thread.apply(op, "count")[0])
        self.thread.indices.define(block, self.block_id)
        self.thread.block = block
        return []

    def _index_or_mask(self, op: ir.Operation) -> list[ir.Value]:
        thread, tile = self.thread, op.result.type
        points = [thread.coordinates(tile, element) for element in thread.elements(tile)]
        if op.name == "mlc.index":
            scalars = [thread.indices.integer(thread.apply(op, "map", p)[0], 64) for p in points]
        else:
            guards = [thread.apply(op, "guards", point) for point in points]
            scalars = [
                thread.indices.holds([coarsest(g) for g in own if not g.is_nonnegative()])
                for own in guards
            ]
        return [vectors.from_elements(scalars)]

    def _broadcast(self, op: ir.Operation) -> list[ir.Value]:
        positions = self.thread.source_positions(named(op).source.type, op.result.type)
        return [vectors.pick(self.values[named(op).source], positions)]

    def _load(self, op: ir.Operation) -> list[ir.Value]:
        return [self.access(op, self.thread.holder_of(op.result.type)).load()]

    @abstractmethod
    def _store_at(self, op: ir.Operation) -> list[ir.Value]: ...

    def _prefix(self, op: ir.Operation) -> list[ir.Value]:
        if not self.thread.layout.keeps_rows_in_warps:
            raise error_at(op, "the threads that share a row of a scan must lie in one warp")
        return running_totals(op, self.thread, self.exchange)

    def _convert_layout(self, op: ir.Operation) -> list[ir.Value]:
        if self._trips:
            raise error_at(op, "a layout cannot be converted inside a loop")
        return [self.redistribute(op)]

    def _store(self, op: ir.Operation) -> list[ir.Value]:
        self.access(op, self.thread.holder_of(named(op).tile.type)).store()
        return []

    def _check(self, op: ir.Operation) -> list[ir.Value]:
        self.fail_if(vectors.any_of(self.values[named(op).failed]), op.attributes["fault"].value)
        return []

    def _for(self, op: ir.Operation) -> list[ir.Value]:
        thread, operands = self.thread, list(op.operands)
        start, stop, stride = map(thread.expr, operands[:3])
        steps = (stop - start).ceil_div(stride)
        bounds = [thread.indices.index(size) for size in (as_expr(0), steps, as_expr(1))]
        carried = [self._carried(op, operand) for operand in operands[3:]]
        loop, block = builder.loop(bounds[0], bounds[1], bounds[2], carried)
        step = variable(f"step{len(self._trips)}", steps)
        position, *running = body(op).arguments
        thread.exprs[position] = start + step * stride
        thread.indices.define(step, block.arguments[0])
        self.values.update(zip(running, list(block.arguments)[1:], strict=True))
        for number, argument in enumerate(running):
            if isinstance(argument.type, ir.IndexType):
                thread.exprs[argument] = variable(f"carried{len(self._trips)}.{number}", _CARRIED)
                thread.indices.define(thread.exprs[argument], self.values[argument])
        self._trips.append(steps)
        with ir.InsertionPoint(block), thread.indices.scope():
            self._lower_block(body(op))
            results = terminator(body(op)).operands
            builder.create("scf.yield", [self._carried(op, value) for value in results])
        self._trips.pop()
        return list(loop.results)

    def _carried(self, loop: ir.Operation, value: ir.Value) -> ir.Value:
        if not isinstance(value.type, ir.IndexType):
            return self.values[value]
        if not self.thread.expr(value).is_within(_CARRIED):
            raise error_at(loop, f"an index that a loop carries must stay below {_CARRIED}")
        return self.thread.indices.index(self.thread.expr(value))

    def _reduce(self, op: ir.Operation) -> list[ir.Value]:
        count, tile = len(op.results), op.operands[0].type
        # Warps exchange their results through a buffer that is safe to use only once.
        is_shared = self._trips and not self.thread.layout.keeps_rows_in_warps
        if list(op.attributes["dimensions"]) != [1] or tile.rank != 2 or is_shared:
            raise error_at(op, "a reduction must be along the columns, and outside any loop")
        operands = [self.values[operand] for operand in op.operands]
        partial, (rows, columns) = operands[:count], self.thread.held(tile)

        def combine(left: Sequence[ir.Value], right: Sequence[ir.Value]) -> list[ir.Value]:
            return _apply_body(body(op), [*left, *right])

        def part(*span: int) -> list[ir.Value]:
            positions = [r * columns + c for r in range(rows) for c in range(*span)]
            return [vectors.pick(vector, positions) for vector in partial]

        # Halving makes a tree, which is both shorter and more accurate than a chain. A lone
        # thread starts with neighbours, as shuffles do, so that alternating terms cancel early.
        is_alone = self.thread.layout.threads == (1, 1)
        odd_columns = []
        while columns > 1:
            half = columns // 2
            odd_columns += [part(columns - 1, columns)] if columns % 2 else []
            neighbours, halves = ((0, 2 * half, 2), (1, 2 * half, 2)), ((0, half), (half, 2 * half))
            left, right = neighbours if is_alone else halves
            partial, columns = combine(part(*left), part(*right)), half
        for column in odd_columns:
            partial = combine(partial, column)
        if tile.shape[1] > 1:
            partial = self.combine_threads(partial, combine)
        return combine(partial, operands[count:])


def _apply_body(block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    values = dict(zip(block.arguments, arguments, strict=True))
    *ops, last = operations(block)
    for op in ops:
        if not op.operands or any(operand not in values for operand in op.operands):
            raise error_at(op, "a reduction's body may use only its arguments")
        type_ = builder.with_element(arguments[0].type, op.result.type)
        operands = [values[operand] for operand in op.operands]
        values[op.result] = builder.value(op.name, operands, type_, **attributes_of(op))
    return [values[operand] for operand in last.operands]


_RULES: dict[str, Callable[[Distributor, ir.Operation], list[ir.Value]]] = {
    "affine.apply": Distributor._affine_apply,
    "affine.max": Distributor._extreme,
    "affine.min": Distributor._extreme,
    "arith.constant": Distributor._constant,
    "linalg.reduce": Distributor._reduce,
    "mlc.block_id": Distributor._block_id,
    "mlc.broadcast": Distributor._broadcast,
    "mlc.check": Distributor._check,
    "mlc.convert_layout": Distributor._convert_layout,
    "mlc.index": lambda self, op: self._index_or_mask(op),
    "mlc.load": lambda self, op: self._load(op),
    "mlc.mask": lambda self, op: self._index_or_mask(op),
    "mlc.philox": lambda self, op: [random_words(op, self.thread)],
    "mlc.prefix": lambda self, op: self._prefix(op),
    "mlc.stash": lambda self, op: self.stash(op),
    "mlc.store": Distributor._store,
    "mlc.store_at": lambda self, op: self._store_at(op),
    "mlc.thread_max": Distributor._thread_max,
    "mlc.unstash": lambda self, op: self.unstash(op),
    "scf.for": Distributor._for,
}
