// RUN: mlc-opt %s --mlc-fp8-casts-to-nvvm=target=sm_89 | FileCheck %s
// RUN: mlc-opt %s --mlc-fp8-casts-to-nvvm=target=sm_80 | FileCheck %s --check-prefix=OLD
// OLD-NOT: cvt
// OLD: arith.truncf {{.*}} to vector<4xf8E5M2>
// OLD-NOT: cvt

module {
  gpu.module @kernel_code {
    // CHECK-LABEL: @pairs
    // CHECK-COUNT-2: cvt.rn.satfinite.e5m2x2.f32
    // CHECK: cvt.rn.f16x2.e4m3x2
    func.func @pairs(%x: vector<4xf32>, %y: vector<2xf8E4M3FN>) -> (vector<4xf8E5M2>, vector<2xf32>) {
      %a = arith.truncf %x : vector<4xf32> to vector<4xf8E5M2>
      %b = arith.extf %y : vector<2xf8E4M3FN> to vector<2xf32>
      return %a, %b : vector<4xf8E5M2>, vector<2xf32>
    }

    // CHECK-LABEL: @single
    // CHECK-NEXT: arith.extf
    func.func @single(%x: vector<1xf8E5M2>) -> vector<1xf32> {
      %a = arith.extf %x : vector<1xf8E5M2> to vector<1xf32>
      return %a : vector<1xf32>
    }
  }
}
