// A second run adds nothing.
// RUN: mlc-opt %s --mlc-overlap-launches=target=sm_90 --mlc-overlap-launches=target=sm_90 | FileCheck %s

// An older GPU lacks the instructions.
// RUN: mlc-opt %s --mlc-overlap-launches=target=sm_80 | FileCheck %s --check-prefix=OLD
// OLD-NOT: mlc.overlaps
// OLD-NOT: griddepcontrol

module {
  // The wait comes first.
  // CHECK: gpu.module @kernel_code attributes {mlc.overlaps}
  // CHECK-NEXT: gpu.func
  // CHECK-NEXT: nvvm.griddepcontrol wait
  // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
  // CHECK-NEXT: gpu.thread_id
  gpu.module @kernel_code {
    gpu.func @kernel(%x: memref<32xf32>) kernel {
      %thread = gpu.thread_id x
      %value = memref.load %x[%thread] : memref<32xf32>
      gpu.return
    }
  }

  // A matmul sets up its barriers and asks for its tensor maps while the kernel before it runs.
  // CHECK: gpu.module @product_code attributes {mlc.overlaps}
  // CHECK: "mlc.barrier_init"
  // CHECK-NEXT: "mlc.prefetch_box"
  // CHECK-NEXT: gpu.barrier
  // CHECK-NEXT: nvvm.griddepcontrol wait
  // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
  // CHECK-NEXT: scf.if
  // CHECK-NEXT: memref.load
  gpu.module @product_code {
    memref.global "private" @barriers : memref<1xi64, 3> = uninitialized
    gpu.func @product(%x: memref<4096xbf16>, %is_producer: i1) kernel {
      %c0 = arith.constant 0 : index
      %barriers = memref.get_global @barriers : memref<1xi64, 3>
      "mlc.barrier_init"(%barriers, %c0) {arrivals = 1} : (memref<1xi64, 3>, index) -> ()
      "mlc.prefetch_box"(%x) {tensor = #mlc.tensor_map<0, [64, 64], [1, 64], [64, 64]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<4096xbf16>) -> ()
      gpu.barrier
      scf.if %is_producer {
        %value = memref.load %x[%c0] : memref<4096xbf16>
      }
      gpu.return
    }
  }

  // A marked load goes before the wait, with its address. The other load does not.
  // CHECK: gpu.module @early_code
  // CHECK-NEXT: gpu.func
  // CHECK-NEXT: gpu.thread_id
  // CHECK-NEXT: memref.load %arg1
  // CHECK-NEXT: gpu.barrier
  // CHECK-NEXT: nvvm.griddepcontrol wait
  // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
  // CHECK: memref.load %arg0
  gpu.module @early_code {
    gpu.func @early(%x: memref<32xf32>, %w: memref<32xf32>) kernel {
      %c0 = arith.constant 0 : index
      %value = memref.load %x[%c0] : memref<32xf32>
      %thread = gpu.thread_id x
      %weight = memref.load %w[%thread] {mlc.early} : memref<32xf32>
      gpu.return
    }
  }

  // An independent matmul lets the next kernel start at once, and waits only before it stores.
  // CHECK: gpu.module @beside_code
  // CHECK: nvvm.griddepcontrol launch_dependents
  // CHECK-NEXT: scf.if
  // CHECK-NEXT: memref.load
  // CHECK-NEXT: "mlc.barrier_wait"
  // CHECK-NEXT: nvvm.griddepcontrol wait
  // CHECK-NEXT: scf.if
  // CHECK-NEXT: memref.store
  func.func private @beside() attributes {mlc.independent}
  gpu.module @beside_code {
    memref.global "private" @barriers : memref<1xi64, 3> = uninitialized
    gpu.func @beside(%x: memref<64xf32>, %y: memref<64xf32>, %is_consumer: i1, %is_inside: i1) kernel {
      %c0 = arith.constant 0 : index
      %barriers = memref.get_global @barriers : memref<1xi64, 3>
      "mlc.barrier_init"(%barriers, %c0) {arrivals = 1} : (memref<1xi64, 3>, index) -> ()
      scf.if %is_consumer {
        %value = memref.load %x[%c0] : memref<64xf32>
        "mlc.barrier_wait"(%barriers, %c0, %c0) : (memref<1xi64, 3>, index, index) -> ()
        scf.if %is_inside {
          memref.store %value, %y[%c0] : memref<64xf32>
        }
      }
      gpu.return
    }
  }

  // One that holds back waits at once, and lets the next kernel start only before it stores.
  // CHECK: gpu.module @crowded_code
  // CHECK: nvvm.griddepcontrol wait
  // CHECK-NEXT: memref.load
  // CHECK-NEXT: "mlc.barrier_wait"
  // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
  // CHECK-NEXT: memref.store
  func.func private @crowded() attributes {mlc.holds_back}
  gpu.module @crowded_code {
    memref.global "private" @barriers : memref<1xi64, 3> = uninitialized
    gpu.func @crowded(%x: memref<64xf32>, %y: memref<64xf32>) kernel {
      %c0 = arith.constant 0 : index
      %barriers = memref.get_global @barriers : memref<1xi64, 3>
      "mlc.barrier_init"(%barriers, %c0) {arrivals = 1} : (memref<1xi64, 3>, index) -> ()
      %value = memref.load %x[%c0] : memref<64xf32>
      "mlc.barrier_wait"(%barriers, %c0, %c0) : (memref<1xi64, 3>, index, index) -> ()
      memref.store %value, %y[%c0] : memref<64xf32>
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
