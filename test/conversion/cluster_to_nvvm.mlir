// RUN: mlc-opt %s --mlc-cluster-to-nvvm | FileCheck %s --implicit-check-not=mlc.cluster_store

module {
  gpu.module @kernel_code {
    // CHECK-LABEL: gpu.func @kernel
    gpu.func @kernel(%value: vector<2xf64>, %shared: memref<8xf64, 3>, %i: index, %rank: index) kernel {
      // CHECK: %[[BYTES:.*]] = arith.constant 8
      // CHECK: arith.muli %arg2, %[[BYTES]]
      // CHECK: %[[OWN:.*]] = llvm.inttoptr {{.*}} to !llvm.ptr<3>
      // CHECK: %[[RANK:.*]] = arith.index_cast %arg3
      // CHECK: %[[REMOTE:.*]] = nvvm.mapa %[[OWN]], %[[RANK]]
      // CHECK: llvm.store %arg0, %[[REMOTE]] {{.*}} !llvm.ptr<7>
      "mlc.cluster_store"(%value, %shared, %i, %rank) : (vector<2xf64>, memref<8xf64, 3>, index, index) -> ()
      // A store to the block's own memory stays.
      // CHECK-NEXT: vector.store
      vector.store %value, %shared[%i] : memref<8xf64, 3>, vector<2xf64>
      gpu.return
    }
  }
}
