"""Tile programs to `gpu.func`s."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.distribution import vectors
from torch_mlc.distribution.distributor import Combine, Distributor
from torch_mlc.distribution.thread import Thread
from torch_mlc.indexing import Expr
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import stored_element
from torch_mlc.ir.module import THREADS, tile_programs
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import attributes_of, body, erase
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.plan import FULL_ALIGNMENT

_WARP = 32
_SHARED_MEMORY = 3


@dataclass(frozen=True)
class TileToGpu(Pass):
    """Distributes each tile over the threads of a block, as its layout says.

    mlc.load : tensor<1x1024xbf16>   ->   vector.load {alignment = 16} : vector<8xbf16>
    linalg.reduce                    ->   gpu.shuffle, then shared memory across warps
    """

    name = "mlc-tile-to-gpu"

    def run(self, module: ir.Module) -> None:
        for program in tile_programs(module):
            code = program.parent
            with ir.InsertionPoint(code), program.location:
                _build_module(program, attributes_of(code))
            erase(code)


def _build_module(program: ir.Operation, attributes: dict[str, ir.Attribute]) -> None:
    schedule = schedule_of(program)
    attributes[THREADS] = builder.integer_attr(schedule.thread_count)
    code = builder.entry_block(builder.create("gpu.module", attributes=attributes, regions=1))
    types = [argument.type for argument in body(program).arguments]
    # No argument is `noalias`, because a result may be written over an input.
    kernel_attributes = {
        "sym_name": program.attributes["sym_name"],
        "function_type": program.attributes["function_type"],
        "kernel": ir.UnitAttr.get(),
        "known_block_size": ir.DenseI32ArrayAttr.get([schedule.thread_count, 1, 1]),
    }
    with ir.InsertionPoint(code):
        kernel = builder.create("gpu.func", attributes=kernel_attributes, regions=1)
    block = builder.entry_block(kernel, types)
    with ir.InsertionPoint(block):
        along_x = ir.Attribute.parse("#gpu<dim x>")
        thread_id, block_id = (
            builder.value(name, [], ir.IndexType.get(), dimension=along_x)
            for name in ("gpu.thread_id", "gpu.block_id")
        )
        distributor = _GpuDistributor(Thread(schedule.layout(), thread_id), block_id, kernel)
        distributor.lower_program(program, list(block.arguments))
        builder.create("gpu.return")


class _GpuDistributor(Distributor):
    widest_access = FULL_ALIGNMENT

    def __init__(self, thread: Thread, block_id: ir.Value, kernel: ir.Operation) -> None:
        super().__init__(thread, block_id)
        self._kernel, self._shared_buffers = kernel, 0

    def fail_if(self, failed: ir.Value, fault: str) -> None:
        # Eager does not check a divisor on a GPU either: the result is unspecified.
        if fault == "index":
            passed = builder.value("arith.xori", [failed, builder.constant(failed.type, 1)])
            # The location would become part of the binary, which identical kernels share.
            with ir.Location.unknown():
                message = ir.StringAttr.get("index out of range")
                builder.create("cf.assert", [passed], [], {"msg": message})

    def combine_threads(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        layout = self.thread.layout
        threads, stride = layout.threads[1], layout.strides[1]
        lanes = min(threads, max(_WARP // stride, 1))
        # In a butterfly every lane ends with the same bits, as the body is commutative.
        for distance in (stride << n for n in range(lanes.bit_length() - 1)):
            partial = combine(partial, [self._exchange(vector, distance) for vector in partial])
        return partial if lanes == threads else self._combine_warps(partial, combine, lanes)

    def _combine_warps(
        self, partial: list[ir.Value], combine: Combine, lanes: int
    ) -> list[ir.Value]:
        thread, rows = self.thread, vectors.length_of(partial[0])
        row_thread, column_thread = thread.position
        warps = thread.layout.threads[1] // lanes
        size = thread.layout.threads[0] * warps * rows
        # Each reduction has buffers of its own, so no second barrier need protect them.
        buffers = [self._shared_buffer(size, vector.type.element_type) for vector in partial]

        def slot(warp: Expr | int) -> ir.Value:
            return thread.indices.index((row_thread * warps + warp) * rows)

        own, is_first = (
            slot(column_thread // lanes),
            thread.indices.holds([column_thread % lanes * -1]),
        )
        with ir.InsertionPoint(
            builder.entry_block(builder.create("scf.if", [is_first], regions=2))
        ):
            for vector, buffer in zip(partial, buffers, strict=True):
                wide = _resize(vector, buffer.type.element_type)
                builder.create("vector.store", [wide, buffer, own])
            builder.create("scf.yield")
        builder.create("gpu.barrier")

        def read(warp: Expr | int) -> list[ir.Value]:
            place = slot(warp)
            loaded = (
                builder.value(
                    "vector.load", [b, place], vectors.vector_type(rows, b.type.element_type)
                )
                for b in buffers
            )
            return [_resize(v, p.type.element_type) for v, p in zip(loaded, partial, strict=True)]

        if 4 < warps <= lanes:
            totals, stride = read(column_thread % warps), thread.layout.strides[1]
            for distance in (stride << n for n in range(warps.bit_length() - 1)):
                totals = combine(totals, [self._exchange(vector, distance) for vector in totals])
            return totals
        parts = [read(warp) for warp in range(warps)]
        while len(parts) > 1:
            parts = [combine(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _shared_buffer(self, size: int, element: ir.Type) -> ir.Value:
        space = builder.integer_attr(_SHARED_MEMORY)
        type_ = ir.MemRefType.get([size], stored_element(element), memory_space=space)
        name = f"partial{self._shared_buffers}"
        self._shared_buffers += 1
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "type": ir.TypeAttr.get(type_),
            "initial_value": ir.UnitAttr.get(),
            "alignment": builder.integer_attr(FULL_ALIGNMENT),
        }
        with ir.InsertionPoint(self._kernel):
            builder.create("memref.global", attributes=attributes)
        symbol = {"name": ir.FlatSymbolRefAttr.get(name)}
        return builder.create("memref.get_global", [], [type_], symbol).result

    def _exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        """The vector of the lane whose number differs in one bit. A shuffle moves 32 bits."""
        i32, element = builder.integer_type(32), vector.type.element_type
        bits = builder.cast("arith.bitcast", vector, builder.integer_type(element.width))
        count = vectors.length_of(vector) * max(element.width // 32, 1)
        if element.width > 32:
            words = builder.value("vector.bitcast", [bits], vectors.vector_type(count, i32))
        else:
            words = _resize(bits, i32)
        width = min(_WARP, self.thread.layout.threads[0] * self.thread.layout.threads[1])
        settings = [builder.constant(i32, distance), builder.constant(i32, width)]
        mode = {"mode": ir.Attribute.parse("#gpu<shuffle_mode xor>")}
        types = [i32, builder.integer_type(1)]
        moved = vectors.from_elements(
            [
                builder.create(
                    "gpu.shuffle", [vectors.element_at(words, i), *settings], types, mode
                ).results[0]
                for i in range(count)
            ]
        )
        if element.width > 32:
            moved = builder.value("vector.bitcast", [moved], bits.type)
        return builder.cast("arith.bitcast", _resize(moved, bits.type.element_type), element)


def _resize(vector: ir.Value, element: ir.Type) -> ir.Value:
    have = vector.type.element_type
    if have == element:
        return vector
    return builder.cast(
        "arith.extui" if have.width < element.width else "arith.trunci", vector, element
    )
