"""The `mlc` dialect: what torch-mlc needs to say that upstream's dialects cannot."""

from mlc_dialects import graph_ops, thread_ops, tile_ops
from mlc_dialects.attributes import BufferAttr, DomainAttr, LayoutAttr, OpaqueType, ScheduleAttr
from mlc_dialects.dialect import MlcDialect

__all__ = [
    "BufferAttr",
    "DomainAttr",
    "LayoutAttr",
    "MlcDialect",
    "OpaqueType",
    "ScheduleAttr",
    "graph_ops",
    "thread_ops",
    "tile_ops",
]
