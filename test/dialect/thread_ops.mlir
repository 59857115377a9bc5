// RUN: mlc-opt %s --verify-diagnostics

func.func @f(%x: vector<1xf32>, %global: memref<8xf32>, %i: index) {
  // expected-error @below {{expects a flat buffer in shared memory}}
  "mlc.cluster_store"(%x, %global, %i, %i) : (vector<1xf32>, memref<8xf32>, index, index) -> ()
  return
}
