"""Runs a few lines of the `gpu` level as a kernel named `k`."""

import numpy as np

from torch_mlc.simulator.kernel import SimulatedKernel

_ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def element_of(dtype):
    dtype = np.dtype(dtype)
    return _ELEMENTS.get(dtype.name, f"i{8 * dtype.itemsize}")


def aligned(count, dtype=np.int32, *, offset=0):
    """Zeros that start `offset` elements after a multiple of 64 bytes."""
    raw = np.zeros(count + offset + 64, dtype)
    start = -raw.ctypes.data % 64 // raw.itemsize + offset
    return raw[start : start + count]


def run(body, *tensors, blocks=1, threads=32, outputs=0, cluster=1):
    """The tensors are `%m0`, `%m1`, ... `%t`, `%b` and `%g` number the thread, the block and the
    thread in the grid, and `%n` is `%t` as an i32. `%s` is 64 words of shared memory.

    Every memref claims 4096 elements, so that only a tensor's real extent can stop an access.
    """
    arguments = [f"%m{i}: memref<4096x{element_of(t.dtype)}>" for i, t in enumerate(tensors)]
    constants = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 4, 16, 32, 63))
    text = f"""
    !m = memref<4096xi32>
    !s = memref<64xi32, 3>
    gpu.module @k_code attributes {{mlc.outputs = {outputs}}} {{
      memref.global "private" @s : !s = uninitialized {{alignment = 8}}
      gpu.func @k({", ".join(arguments)}) kernel
          attributes {{known_cluster_size = array<i32: {cluster}, 1, 1>}} {{
        {constants}
        %t = gpu.thread_id x
        %b = gpu.block_id x
        %threads = gpu.block_dim x
        %first = arith.muli %b, %threads : index
        %g = arith.addi %first, %t : index
        %n = arith.index_cast %t : index to i32
        %s = memref.get_global @s : !s
        {body}
        gpu.return
      }}
    }}"""
    SimulatedKernel(text).launch(blocks, threads, tensors)
    return tensors[-1] if tensors else None
