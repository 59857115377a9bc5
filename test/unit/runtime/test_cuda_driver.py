from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_mlc.errors import CompileError
from torch_mlc.indexing import ONE
from torch_mlc.plan import Kernel
from torch_mlc.runtime.cuda.driver import CudaError, CudaFunction
from torch_mlc.runtime.launchers import load_on_gpu
from torch_mlc.targets.description import find_target
from torch_mlc.targets.nvptx import assemble, to_ptx

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

STORE = """define ptx_kernel void @store(ptr %p, i64 %value) {
  store i64 %value, ptr %p
  ret void
}"""


def load(symbol="store", threads=1):
    target = find_target("sm_{}{}".format(*torch.cuda.get_device_capability(0)))
    kernel = Kernel(symbol, assemble(to_ptx(STORE, target), target), ONE, threads)
    return load_on_gpu(kernel, torch.device("cuda:0"))(())


def test_a_missing_driver_or_gpu_is_named():
    # Either there is no driver, or there is no GPU with this number.
    with pytest.raises((CompileError, CudaError), match=r"needs an NVIDIA GPU|opening GPU 999"):
        CudaFunction(Kernel("store", b"", ONE, 1), 999)


@needs_gpu
def test_new_threads_launch_with_their_own_arguments():
    kernel, out = load(), torch.zeros(256, dtype=torch.int64, device="cuda:0")
    start = out.data_ptr()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: kernel.launch([start + 8 * i, -i << 33], 0), range(256)))
    assert out.tolist() == [-i << 33 for i in range(256)]


@needs_gpu
def test_loading_launching_and_unloading_during_graph_capture():
    out, graph = torch.zeros(1, dtype=torch.int64, device="cuda:0"), torch.cuda.CUDAGraph()
    unused = load()
    with torch.cuda.graph(graph):
        kernel = load()
        del unused
        kernel.launch([out.data_ptr(), 7], torch.cuda.current_stream().cuda_stream)
    assert out.item() == 0
    graph.replay()
    assert out.item() == 7


@needs_gpu
def test_driver_errors_are_named():
    with pytest.raises(CudaError, match="finding the kernel absent"):
        load("absent")
    with pytest.raises(CudaError, match="launching store with 1 blocks of 4096 threads"):
        load(threads=4096).launch([0, 0], 0)
