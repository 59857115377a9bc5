"""CUDA graphs whose kernels and copies can be pointed at other memory between launches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cuda.bindings import driver

from torch_mlc.runtime.cuda.driver import check, enter_context, primary_context, release_with

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_HOST = int(driver.CUmemorytype.CU_MEMORYTYPE_HOST)


class _Instance:
    def __init__(self, graph: Any, context: Any) -> None:
        self.handle = check(driver.cuGraphInstantiate(graph, 0), "instantiating a graph")
        release_with(self, context, driver.cuGraphExecDestroy, self.handle)


class CudaGraph:
    """Records what is queued on `stream`, from its creation until `finish` or `abandon`."""

    def __init__(self, stream: int, device_index: int) -> None:
        self.stream, self.context = stream, primary_context(device_index)
        self.executable: Any = None
        self.node_stores: list[Callable[[], Any]] = []
        """Each writes a copy's current settings to the graph. Updates reach only its instance."""
        enter_context(device_index)
        # In this mode no other thread, and no allocation of ours, is refused anything.
        check(driver.cuStreamBeginCapture(stream, _RELAXED), "starting to capture a graph")

    def finish(self) -> None:
        # Nodes are named by their handles in the graph, so it must live as long as its instance.
        self._graph = check(driver.cuStreamEndCapture(self.stream), "capturing a graph")
        release_with(self, self.context, driver.cuGraphDestroy, self._graph)
        self._instantiate()

    def rebuild(self) -> None:
        """Makes a new instance, with the copies as they are and the kernels as they were recorded.
        The old one's launches still run."""
        for store in self.node_stores:
            check(store(), "updating a node of a graph")
        self._instantiate()

    def _instantiate(self) -> None:
        self._instance = _Instance(self._graph, self.context)
        self.executable = self._instance.handle

    def abandon(self) -> None:
        failed, graph = driver.cuStreamEndCapture(self.stream)
        if not failed:  # A capture that was spoilt ends too, but leaves no graph.
            check(driver.cuGraphDestroy(graph), "destroying a graph")

    def launch(self, stream: int) -> None:
        result = driver.cuGraphLaunch(self.executable, stream)
        if result[0]:
            check(result, "launching a graph")

    def node_count(self) -> int:
        return int(_checked(driver.cuGraphGetNodes(self._captured(), 0), "reading a capture")[-1])

    def first_node_on_host(self) -> int | None:
        """The number of the first node that a replay could not repeat on the GPU alone."""
        count = self.node_count()
        nodes, _ = _checked(driver.cuGraphGetNodes(self._captured(), count), "reading a capture")
        return next((n for n, node in enumerate(nodes[:count]) if not _is_on_gpu(node)), None)

    def _captured(self) -> Any:
        _, _, graph, *_ = _checked(driver.cuStreamGetCaptureInfo(self.stream), "reading a capture")
        return graph

    def last_node(self) -> Any:
        _, _, _, nodes, *_ = _checked(
            driver.cuStreamGetCaptureInfo(self.stream), "reading a capture"
        )
        return driver.CUgraphNode(int(nodes[0]))


def _checked(result: tuple[Any, ...], doing: str) -> Sequence[Any]:
    check(result[:1], doing)
    return result[1:]


def _is_on_gpu(node: Any) -> bool:
    kinds, kind = driver.CUgraphNodeType, check(driver.cuGraphNodeGetType(node), "reading a node")
    if kind != kinds.CU_GRAPH_NODE_TYPE_MEMCPY:
        return kind not in (kinds.CU_GRAPH_NODE_TYPE_HOST, kinds.CU_GRAPH_NODE_TYPE_MEM_ALLOC)
    copy = check(driver.cuGraphMemcpyNodeGetParams(node), "reading a node")
    ends = (copy.srcMemoryType, copy.srcDevice), (copy.dstMemoryType, copy.dstDevice)
    return all(int(kind) != _HOST and _is_gpu_memory(address) for kind, address in ends)


def _is_gpu_memory(address: Any) -> bool:
    asked = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    failed, kind = driver.cuPointerGetAttribute(asked, address)
    return not failed and int(kind) != _HOST


class CopyNode:
    """Records a copy of which one end, the source if `inward`, is given later."""

    def __init__(
        self, graph: CudaGraph, destination: int, source: int, size: int, *, inward: bool
    ) -> None:
        check(driver.cuMemcpyDtoDAsync(destination, source, size, graph.stream), "copying")
        self._graph, self._node = graph, graph.last_node()
        self._end = "srcDevice" if inward else "dstDevice"
        self._settings = check(driver.cuGraphMemcpyNodeGetParams(self._node), "reading a node")
        store = partial(driver.cuGraphMemcpyNodeSetParams, self._node, self._settings)
        graph.node_stores.append(store)

    def point_at(self, address: int) -> None:
        graph, node, settings = self._graph, self._node, self._settings
        setattr(settings, self._end, address)
        result = driver.cuGraphExecMemcpyNodeSetParams(
            graph.executable, node, settings, graph.context
        )
        if result[0]:  # An instance takes only memory of the kind that it was made with.
            graph.rebuild()
