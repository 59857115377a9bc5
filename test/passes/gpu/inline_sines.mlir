// RUN: mlc-opt %s --mlc-inline-sines | FileCheck %s

module {
  gpu.module @kernel_code {
    // One branch and one copy of the library's code serve all eight elements.
    // CHECK-LABEL: @cosines
    // CHECK-NOT: math.cos
    // CHECK: math.fma {{.*}} : vector<8xf32>
    // CHECK: %[[RESULT:.*]] = scf.if
    // CHECK: scf.for
    // CHECK: math.cos {{.*}} : vector<1xf32>
    // CHECK-NOT: math.cos
    // CHECK: return %[[RESULT]]
    func.func @cosines(%x: vector<8xf32>) -> vector<8xf32> {
      %y = math.cos %x : vector<8xf32>
      return %y : vector<8xf32>
    }

    // The polynomials are good for f32 alone, and a tangent has none.
    // CHECK-LABEL: @others
    // CHECK-NEXT: math.sin
    // CHECK-NEXT: math.tan
    // CHECK-NEXT: return
    func.func @others(%x: vector<4xf64>, %y: vector<4xf32>) -> (vector<4xf64>, vector<4xf32>) {
      %a = math.sin %x : vector<4xf64>
      %b = math.tan %y : vector<4xf32>
      return %a, %b : vector<4xf64>, vector<4xf32>
    }
  }
}
