// RUN: mlc-opt %s --mlc-expand-fp8-casts | FileCheck %s

module {
  gpu.module @kernel_code {
    // CHECK-LABEL: @narrowed
    // CHECK-NOT: arith.truncf
    // CHECK: arith.bitcast {{.*}} vector<4xi8> to vector<4xf8E4M3FN>
    func.func @narrowed(%x: vector<4xf32>) -> vector<4xf8E4M3FN> {
      %y = arith.truncf %x : vector<4xf32> to vector<4xf8E4M3FN>
      return %y : vector<4xf8E4M3FN>
    }

    // CHECK-LABEL: @widened
    // CHECK: arith.extf {{.*}} vector<4xf16> to vector<4xf32>
    func.func @widened(%x: vector<4xf8E5M2>) -> vector<4xf32> {
      %y = arith.extf %x : vector<4xf8E5M2> to vector<4xf32>
      return %y : vector<4xf32>
    }

    // CHECK-LABEL: @integers
    // CHECK: arith.sitofp {{.*}} vector<4xi8> to vector<4xf32>
    // CHECK: arith.bitcast {{.*}} vector<4xi8> to vector<4xf8E5M2>
    func.func @integers(%x: vector<4xi8>) -> vector<4xf8E5M2> {
      %y = arith.sitofp %x : vector<4xi8> to vector<4xf8E5M2>
      return %y : vector<4xf8E5M2>
    }

    // CHECK-LABEL: @halves
    // CHECK-NEXT: arith.truncf
    // CHECK-NEXT: return
    func.func @halves(%x: vector<4xf32>) -> vector<4xbf16> {
      %y = arith.truncf %x : vector<4xf32> to vector<4xbf16>
      return %y : vector<4xbf16>
    }
  }
}
