// RUN: mlc-opt %s --mlc-pool-shared-memory | FileCheck %s

module {
  // CHECK-LABEL: gpu.module @large_code
  // CHECK-SAME: mlc.shared_bytes = 65552
  gpu.module @large_code {
    // CHECK-NEXT: memref.global @shared_pool : memref<0xi8, 3>
    // CHECK-NEXT: gpu.func
    memref.global "private" @small : memref<3xf32, 3> = uninitialized
    memref.global "private" @large : memref<32768xbf16, 3> = uninitialized
    gpu.func @kernel() kernel {
      // CHECK: %[[START:.*]] = arith.constant 0
      // CHECK: memref.view %{{.*}}[%[[START]]][] : memref<0xi8, 3> to memref<3xf32, 3>
      %0 = memref.get_global @small : memref<3xf32, 3>
      // CHECK: %[[ALIGNED:.*]] = arith.constant 16
      // CHECK: memref.view %{{.*}}[%[[ALIGNED]]][] : memref<0xi8, 3> to memref<32768xbf16, 3>
      %1 = memref.get_global @large : memref<32768xbf16, 3>
      gpu.return
    }
  }

  // Exactly 48 KiB may be declared.
  // CHECK-LABEL: gpu.module @small_code {
  gpu.module @small_code {
    // CHECK-NEXT: memref.global "private" @buffer
    memref.global "private" @buffer : memref<12288xf32, 3> = uninitialized
    gpu.func @kernel() kernel {
      // CHECK: memref.get_global @buffer
      %0 = memref.get_global @buffer : memref<12288xf32, 3>
      gpu.return
    }
  }
}
