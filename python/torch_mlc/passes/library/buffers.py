"""Puts the operands of library calls into memory, and their results to use, with few copies."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch_mlir import ir

from torch_mlc.analysis.memory import MAX_EXCESS, dense_spec, memory_specs
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ZERO, Shape, dense_strides, identity_index, product
from torch_mlc.ir import builder, graph_builder, rewriting
from torch_mlc.ir.buffers import buffer_attr, tensor_type
from torch_mlc.ir.library import BORROWS, MUTATES, STARTS
from torch_mlc.ir.maps import sizes_attr
from torch_mlc.ir.module import callee_name, entry_function, functions
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import produced_by, producer, users
from torch_mlc.passes.library.layouts import Strided, strided_view
from torch_mlc.plan import TensorSpec

# A result may keep so small a share of its memory unused, as the rows that pad a vocabulary.
_MAX_UNUSED = 64

Accept = Callable[[Strided], bool]
Order = tuple[int, ...]


class Buffers:
    def __init__(self, module: ir.Module, shapes: Shapes) -> None:
        self._shapes, self._callees = shapes, functions(module)
        self.specs = memory_specs(entry_function(module), self._callees)
        self._aliases: dict[tuple[ir.Value, Strided], ir.Value] = {}
        # For each value, the buffers that hold it and that nothing writes to.
        self._copies: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for buffer in self.specs:
            if (op := produced_by(buffer, "mlc.materialize")) and not self._is_written(buffer):
                self._copies[named(op).source].append(buffer)

    def existing(
        self, value: ir.Value, accept: Accept, order: Order | None = None
    ) -> ir.Value | None:
        """An alias of memory that holds the value already, in a layout that is accepted."""
        point = identity_index(self._shapes.of(value))
        for level in reversed([*through_views(value, point, self._shapes)]):
            own = [level.value] if level.value in self.specs else []
            for buffer in (*own, *self._copies.get(level.value, ())):
                if (view := strided_view(level, point, self.specs[buffer])) and accept(view):
                    _hoist(buffer)
                    return self.alias(buffer, _with_unit_strides(view, order))
        return None

    def provide(self, value: ir.Value, accept: Accept, order: Order | None = None) -> ir.Value:
        """The value in memory, in a layout that is accepted, as a dense one in `order` must be.
        What it is a view of is stored if that will do, since other calls may read that too."""
        if (found := self.existing(value, accept, order)) is not None:
            return found
        shape, element = self._shapes.of(value), value.type.element_type
        point, largest = identity_index(shape), MAX_EXCESS * product(shape).hint
        _, *sources = through_views(value, point, self._shapes)
        for level in reversed(sources):
            spec = dense_spec(self._shapes.of(level.value), element)
            is_open = level.value not in self.specs and product(spec.shape).hint <= largest
            if is_open and (view := strided_view(level, point, spec)) and accept(view):
                return self.alias(self.store(level.value, spec), _with_unit_strides(view, order))
        return self.store(value, dense_spec(shape, element, order))

    def dense(self, value: ir.Value, order: Order | None = None) -> ir.Value:
        strides = dense_strides(self._shapes.of(value), order)
        return self.provide(value, lambda view: view.has_strides(strides), order)

    def store(self, value: ir.Value, spec: TensorSpec) -> ir.Value:
        # A location says which traced node a buffer holds. A call's own views hold none.
        op = producer(value)
        is_traced = op is not None and op.location != ir.Location.current
        with op.location if op is not None and is_traced else ir.Location.unknown():
            stored = graph_builder.materialize(value, spec)
        self.specs[stored] = spec
        self._copies[value].append(stored)
        return stored

    def alias(self, buffer: ir.Value, view: Strided) -> ir.Value:
        if view == Strided(self.specs[buffer], ZERO):
            return buffer
        if (buffer, view) not in self._aliases:
            self._aliases[buffer, view] = self._new_alias(buffer, view)
        return self._aliases[buffer, view]

    def drop_copies_of(self, result: ir.Value) -> None:
        """Where a library's result is stored again just as it lies, it serves itself."""
        spec, is_taken = self.specs[result], False
        for copy, is_sole_user in list(_copies_through_views(result)):
            wanted = self.specs[copy.result]
            point = identity_index(wanted.shape)
            *_, base = through_views(named(copy).source, point, self._shapes)
            view = strided_view(base, point, spec) if base.value == result else None
            unused = product(spec.shape) - product(wanted.shape)
            is_whole = unused == 0 or 0 < unused.low <= unused.high <= spec.span.low // _MAX_UNUSED
            if not view or view.offset != 0 or not is_whole or not view.has_strides(wanted.strides):
                continue
            readers = list(users_through_aliases(copy.result))
            if any(reader.name in ("mlc.scatter", "mlc.write") for reader in readers):
                continue
            # Two results never share memory, and nothing else may see a write.
            is_seen = not all(BORROWS in self._flags(reader) for reader in readers)
            if (is_seen and is_taken) or (self._is_written(copy.result) and not is_sole_user):
                continue
            is_taken |= is_seen
            with ir.InsertionPoint(copy), copy.location:
                same = (
                    result
                    if wanted == spec
                    else self._new_alias(result, Strided(wanted, view.offset))
                )
            self._forget(copy)
            rewriting.replace(copy, [same])

    def _new_alias(self, buffer: ir.Value, view: Strided) -> ir.Value:
        spec = replace(view.spec, dtype=self.specs[buffer].dtype)
        type_ = tensor_type(spec.shape, buffer.type.element_type)
        place = {"buffer": buffer_attr(spec), "offset": sizes_attr([view.offset])}
        alias = builder.value("mlc.alias", [buffer], type_, **place)
        self.specs[alias] = spec
        return alias

    def _forget(self, copy: ir.Operation) -> None:
        """A new value may get the address of one that is erased."""
        source = named(copy).source
        self._copies[source] = [other for other in self._copies[source] if other != copy.result]
        self._copies.pop(copy.result, None)
        del self.specs[copy.result]
        self._shapes.forget(copy)

    def _flags(self, op: ir.Operation) -> Sequence[str]:
        callee = self._callees.get(callee_name(op)) if op.name == "func.call" else None
        return callee.attributes if callee is not None else ()

    def _is_written(self, buffer: ir.Value) -> bool:
        return any(
            user.name in ("mlc.scatter", "mlc.write")
            or MUTATES in self._flags(user)
            or STARTS in self._flags(user)
            for user in users_through_aliases(buffer)
        )


def _hoist(buffer: ir.Value) -> None:
    """The results of the function are stored at its end, which is too late for a call."""
    op, here = produced_by(buffer, "mlc.materialize"), ir.InsertionPoint.current.ref_operation
    if op is not None and not op.is_before_in_block(here):
        op.move_before(here)


def _with_unit_strides(view: Strided, order: Order | None) -> Strided:
    """ATen reads the order of the axes from all strides, even those that move nothing."""
    shape: Shape = view.spec.shape
    axes = zip(shape, view.spec.strides, dense_strides(shape, order), strict=True)
    strides = tuple(dense if size == 1 else own for size, own, dense in axes)
    return Strided(replace(view.spec, strides=strides), view.offset)


def users_through_aliases(buffer: ir.Value) -> Iterator[ir.Operation]:
    pending = users(buffer)
    for user in pending:
        if user.name == "mlc.alias":
            pending += users(user.result)
        else:
            yield user


def _copies_through_views(value: ir.Value) -> Iterator[tuple[ir.Operation, bool]]:
    """Each `mlc.materialize` of the value or of a view of it, and whether nothing else reads it."""
    pending = [(value, True)]
    for each, is_sole in pending:
        readers = users(each)
        for user in readers:
            if user.name == "mlc.view":
                pending.append((user.result, is_sole and len(readers) == 1))
            elif user.name == "mlc.materialize":
                yield user, is_sole and len(readers) == 1
