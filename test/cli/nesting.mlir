// These passes are anchored on func.func, on any function, and on gpu.module.
// RUN: mlc-opt %s --affine-loop-tile=tile-size=2 --affine-loop-unroll=unroll-factor=-1 --convert-gpu-to-nvvm | FileCheck %s

// CHECK: affine.for {{.*}} step 2
// CHECK-NOT: affine.for
// CHECK-COUNT-2: affine.store
func.func @fill(%buffer: memref<8xf32>, %value: f32) {
  affine.for %i = 0 to 8 {
    affine.store %value, %buffer[%i] : memref<8xf32>
  }
  return
}

// CHECK: llvm.func @kernel
gpu.module @kernels {
  gpu.func @kernel() kernel {
    gpu.return
  }
}
