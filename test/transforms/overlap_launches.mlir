// A second run adds nothing.
// RUN: mlc-opt %s --mlc-overlap-launches=target=sm_90 --mlc-overlap-launches=target=sm_90 | FileCheck %s

// An older GPU lacks the instructions.
// RUN: mlc-opt %s --mlc-overlap-launches=target=sm_80 | FileCheck %s --check-prefix=OLD
// OLD-NOT: mlc.overlaps
// OLD-NOT: griddepcontrol

module {
  // The wait comes before any access to memory.
  // CHECK: gpu.module @kernel_code attributes {mlc.overlaps}
  // CHECK-NEXT: gpu.func
  // CHECK-NEXT: nvvm.griddepcontrol wait
  // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
  // CHECK-NEXT: memref.load
  gpu.module @kernel_code {
    gpu.func @kernel(%x: memref<f32>) kernel {
      %value = memref.load %x[] : memref<f32>
      gpu.return
    }
  }

  // CHECK: module @host_code {
  // CHECK-NOT: griddepcontrol
  module @host_code {
    func.func @host() {
      return
    }
  }
}
