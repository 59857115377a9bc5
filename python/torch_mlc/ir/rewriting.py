"""Walking, copying and erasing ops, in ways that cannot crash the bindings."""

from collections.abc import Container, Iterable, Iterator, Sequence

from torch_mlir import ir


def body(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def operations(block: ir.Block) -> list[ir.Operation]:
    """A snapshot, which stays valid while the block is edited."""
    return [op.operation for op in block]


def terminator(block: ir.Block) -> ir.Operation:
    return operations(block)[-1]


def nested_operations(op: ir.Operation) -> Iterator[ir.Operation]:
    """Every op inside `op`, parents first."""
    for region in op.regions:
        for block in region:
            for child in operations(block):
                yield child
                yield from nested_operations(child)


def producer(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def produced_by(value: ir.Value, name: str) -> ir.Operation | None:
    op = producer(value)
    return op if op is not None and op.name == name else None


def constant_number(value: ir.Value) -> int | float | None:
    """Of a constant scalar, or of a tensor or a vector whose elements are all alike."""
    if (constant := produced_by(value, "arith.constant")) is None:
        return None
    number = constant.attributes["value"]
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        number = number.get_splat_value()
    return getattr(number, "value", None)


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def is_unused(op: ir.Operation) -> bool:
    return not any(True for result in op.results for _ in result.uses)


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    return dict(op.attributes.items())


def integers(attribute: Iterable[ir.Attribute]) -> tuple[int, ...]:
    return tuple(ir.IntegerAttr(item).value for item in attribute)


def erase(op: ir.Operation) -> None:
    """Erases an op. The bindings segfault later if it is still in use, so that is checked."""
    if not is_unused(op):
        raise AssertionError(f"erasing '{op.name}', which is still in use")
    op.erase()


def replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    erase(op)


def clone(op: ir.Operation, mapping: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Copies an op to the insertion point, with the values in `mapping` replaced at any depth,
    and adds its results to `mapping`."""
    copy = op.clone().operation
    for user in (copy, *nested_operations(copy)):
        for position, operand in enumerate(user.operands):
            if operand in mapping:
                user.operands[position] = mapping[operand]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def used_values(op: ir.Operation) -> list[ir.Value]:
    """An op's operands, and the values from outside that its regions use."""
    inside: set[ir.Value] = set()
    used = list(op.operands)
    for holder in (op, *nested_operations(op)):
        if holder is not op:
            used += holder.operands
            inside.update(holder.results)
        inside.update(a for region in holder.regions for block in region for a in block.arguments)
    return [value for value in dict.fromkeys(used) if value not in inside]


def erase_unused(block: ir.Block, names: Container[str]) -> None:
    """Erases the ops of these names that nothing uses, and those that only they use."""
    for op in reversed(operations(block)):
        if op.name in names and op.results and is_unused(op):
            erase(op)
