"""The steps of a schedule, while they are being merged."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from torch_mlir import ir

from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.kernel.placement import Placement, Refusal


@dataclass(eq=False)
class Node:
    """A kernel, or else one library `call`."""

    position: Fraction
    call: ir.Operation | None = None
    anchors: list[Anchor] = field(default_factory=list)
    writes: list[ir.Operation] = field(default_factory=list)
    placement: Placement | None = None
    refusals: list[tuple[ir.Value, str]] = field(default_factory=list)
    """Each has a value of the kernel that this one did not join, and the reason."""
    inputs: set["Node"] = field(default_factory=set)
    users: set["Node"] = field(default_factory=set)

    def follow(self, earlier: Iterable["Node"]) -> None:
        for node in set(earlier) - {self}:
            self.inputs.add(node)
            node.users.add(self)


def common_position(nodes: Collection[Node]) -> Fraction:
    """One that lies after all their inputs and before all their users."""
    inputs = [other.position for node in nodes for other in node.inputs if other not in nodes]
    earliest, wanted = max(inputs, default=Fraction(0)), max(node.position for node in nodes)
    users = []
    # A value that every layer reads has many users, and nearly any one of them ends the search.
    for user in (user for node in nodes for user in node.users if user not in nodes):
        if user.position <= earliest:
            raise Refusal("a library call or another kernel must run between them")
        users.append(user.position)
    return wanted if not users or wanted < min(users) else (earliest + min(users)) / 2
