"""`mlc.places`, which says where each result of a call lives.

{offset = 4096}   in the arena, that many bytes in
{region = 2}      in the arena, in a part of it whose size follows from the symbolic sizes
{over = 1}        in the memory of operand 1, which is dead afterwards
{}                in memory of its own, which nothing outside the plan ever sees
unit              in memory of its own, which may outlive the plan's run

`mlc.in_place` has pairs of positions: a result, and an operand that it could be written over.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.plan import Place

PLACES, IN_PLACE = "mlc.places", "mlc.in_place"


def set_places(call: ir.Operation, places: Sequence[Mapping[str, int] | None]) -> None:
    def encode(place: Mapping[str, int]) -> ir.Attribute:
        return ir.DictAttr.get({key: builder.integer_attr(n) for key, n in place.items()})

    entries = [ir.UnitAttr.get() if place is None else encode(place) for place in places]
    if any(place is not None for place in places):
        call.attributes[PLACES] = ir.ArrayAttr.get(entries)
    elif PLACES in call.attributes:
        del call.attributes[PLACES]


def read_places(
    call: ir.Operation, operands: Sequence[int], results: Sequence[int]
) -> Iterator[Place]:
    """`operands` and `results` are the slots of the call's."""
    entries = call.attributes.get(PLACES)
    if entries is None:
        return
    if not isinstance(entries, ir.ArrayAttr) or len(entries) != len(results):
        raise error_at(call, f"'{PLACES}' must have one entry for each result")
    for slot, entry in zip(results, entries, strict=True):
        if isinstance(entry, ir.UnitAttr):
            continue
        fields = {f.name: f.attr for f in entry} if isinstance(entry, ir.DictAttr) else None
        match fields:
            case {"offset": ir.IntegerAttr(value=offset)} if offset >= 0 and offset % 16 == 0:
                yield Place(slot, offset=offset)
            case {"region": ir.IntegerAttr(value=region)} if region >= 0:
                yield Place(slot, region=region)
            case {"over": ir.IntegerAttr(value=position)} if 0 <= position < len(operands):
                yield Place(slot, over=operands[position])
            case dict() if not fields:
                yield Place(slot)
            case _:
                raise error_at(call, f"{entry} is not a place for a result")


def set_in_place(call: ir.Operation, pairs: Sequence[tuple[int, int]]) -> None:
    if pairs:
        call.attributes[IN_PLACE] = ir.ArrayAttr.get([*map(builder.integers_attr, pairs)])


def read_in_place(
    call: ir.Operation, operands: Sequence[int], results: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The pairs' slots."""
    entries = call.attributes.get(IN_PLACE, ir.ArrayAttr.get([]))
    for entry in entries if isinstance(entries, ir.ArrayAttr) else [None]:
        match [*entry] if isinstance(entry, ir.ArrayAttr) else None:
            case [ir.IntegerAttr(value=result), ir.IntegerAttr(value=operand)]:
                if 0 <= result < len(results) and 0 <= operand < len(operands):
                    yield results[result], operands[operand]
                    continue
        raise error_at(call, f"'{IN_PLACE}' must list pairs of a result and an operand")
