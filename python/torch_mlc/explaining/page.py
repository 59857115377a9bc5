"""Fills the report's page with data. The page's script draws it, and only ever as text."""

import base64
import gzip
import json
import linecache
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from typing import Any

from torch_mlc.driver.build import details_of
from torch_mlc.driver.jobs import KernelDetails
from torch_mlc.explaining.graphs import Graph, Parts
from torch_mlc.measure.profiling import measure_roofs
from torch_mlc.plan import Launch, LibraryCall
from torch_mlc.report import KernelReport, LibraryCallReport, Report, abridged, describe_spec
from torch_mlc.runtime.addresses import ARENA, Addresses
from torch_mlc.runtime.tensors import TensorLayout


def page_of(title: str, report: Report, parts: Parts) -> str:
    data = _Data()
    for part in parts:
        if isinstance(part, Graph):
            data.add_graph(part)
        elif isinstance(part, LibraryCallReport):
            data.add_call(part, **_placed(part))
        else:
            data.add_step("break", "graph break", part.sources, reasons=[part.reason])
    timed = [part.compiled.device for part in parts if isinstance(part, Graph) and part.seconds]
    content = {
        "title": title,
        "target": report.target,
        "recompiles": [entry.cause for entry in report.recompiles],
        "roofs": measure_roofs(timed[0]) if timed else None,
        **vars(data),
    }
    # No "<" is left, so nothing in the data can end its element.
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    page, style, script = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    return page.replace("/*style*/", style).replace("/*script*/", script).replace("/*data*/", text)


class _Data:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.kernels: list[dict[str, Any]] = []
        self.graphs: list[dict[str, Any]] = []
        self.lines: dict[str, str] = {}
        self.passes: Counter[str] = Counter()

    def add_step(self, kind: str, name: str, sources: Sequence[str], **fields: Any) -> None:
        for source in sources:
            file, _, line = source.rpartition(":")
            self.lines[source] = linecache.getline(file, int(line)).strip()
        self.steps.append({"kind": kind, "name": name, "sources": sources, **fields})

    def add_call(self, call: LibraryCallReport, **fields: Any) -> None:
        fields |= {"reasons": [call.reason], "advice": call.advice, "outside": call.not_captured}
        self.add_step("library", call.op, call.sources, **fields)

    def add_graph(self, graph: Graph) -> None:
        compiled, sizes = graph.compiled, graph.compiled.sizes
        whole, details = details_of(compiled.source, compiled.target, compiled.schedules, sizes)
        numbers = {kernel.name: len(self.kernels) + n for n, kernel in enumerate(details)}
        self.kernels += map(_kernel, details)
        for seconds in (whole.seconds, *(kernel.seconds for kernel in details)):
            self.passes.update(seconds)
        plan, reports = compiled.plan, iter(graph.report().steps)
        addresses = Addresses(plan)
        specs = addresses.specs
        # The row of the step that made each slot's memory, and the slot that owns that memory.
        makers: dict[int, int] = {}
        owners = {place.slot: place.over for place in plan.places if place.over is not None}
        last_uses: dict[int, int] = {}
        for step in plan.steps:
            outputs, row = [slot for slot, _ in step.outputs], len(self.steps)
            if not isinstance(step, Launch | LibraryCall):
                for operand in step.operands:
                    owners[outputs[0]] = operand
                    makers |= {outputs[0]: makers[operand]} if operand in makers else {}
                continue
            own: Any = next(reports)
            shared = {
                "seconds": own.seconds,
                "after": sorted({makers[slot] for slot in step.operands if slot in makers}),
                **_placed(own),
            }
            if isinstance(step, Launch):
                kernel = step.kernel
                launch = [kernel.blocks.evaluate(sizes), kernel.threads, kernel.shared_bytes]
                shared |= {"kernel": numbers[kernel.name], "launch": launch, "ops": own.torch_ops}
                self.add_step("kernel", own.name, own.sources, reasons=own.refusals, **shared)
            else:
                inner = [f"{name}: {report}" for name, report in own.graphs]
                self.add_call(own, inner=inner, **shared)
            makers |= dict.fromkeys(outputs, row)
            for slot in (*step.operands, *outputs):
                while slot in owners:
                    slot = owners[slot]
                last_uses[slot] = row
        symbols, arena_bytes = addresses.lay_out(sizes)
        buffers = [
            [
                makers[slot],
                last_uses[slot],
                offset.evaluate(symbols),
                TensorLayout.of(spec, sizes).bytes,
                describe_spec(spec, sizes),
            ]
            for slot, (root, offset) in addresses.of.items()
            if root == ARENA and slot not in owners and (spec := specs[slot])
        ]
        self.graphs.append(
            {"arena": arena_bytes, "buffers": buffers, "levels": _packed(whole.levels)}
        )


def _placed(step: KernelReport | LibraryCallReport) -> dict[str, Any]:
    return {"module": abridged(step.modules), "reads": step.reads, "writes": step.writes}


def _kernel(details: KernelDetails) -> dict[str, Any]:
    return {
        "schedule": asdict(details.schedule),
        "resources": details.resources and asdict(details.resources),
        "bytes": details.bytes_moved,
        "operations": details.operations,
        "levels": _packed(details.levels),
    }


def _packed(levels: dict[str, str]) -> dict[str, str]:
    """IR is most of the page, and shrinks tenfold."""
    return {
        level: base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
        for level, text in levels.items()
    }
