// RUN: mlc-opt %s --mlc-share-reciprocals | FileCheck %s

module {
  gpu.module @kernel_code {
    // Two rows of four have two reciprocals, and one branch to a loop of plain divisions.
    // CHECK-LABEL: @by_row
    // CHECK: arith.divf {{.*}} : vector<2xf32>
    // CHECK: %[[RESULT:.*]] = scf.if
    // CHECK: scf.for
    // CHECK: arith.divf {{.*}} : vector<1xf32>
    // CHECK: else
    // CHECK-COUNT-2: math.fma {{.*}} : vector<8xf32>
    // CHECK-NOT: arith.divf
    // CHECK: return %[[RESULT]]
    func.func @by_row(%x: vector<8xf32>, %sums: vector<2xf32>) -> vector<8xf32> {
      %y = vector.shuffle %sums, %sums [0, 0, 0, 0, 1, 1, 1, 1] : vector<2xf32>, vector<2xf32>
      %q = arith.divf %x, %y : vector<8xf32>
      return %q : vector<8xf32>
    }

    // CHECK-LABEL: @by_constant
    // CHECK: arith.divf {{.*}} : vector<1xf32>
    // CHECK: math.fma {{.*}} : vector<4xf32>
    func.func @by_constant(%x: vector<4xf32>) -> vector<4xf32> {
      %nine = arith.constant dense<9.0> : vector<4xf32>
      %q = arith.divf %x, %nine : vector<4xf32>
      return %q : vector<4xf32>
    }

    // Divisors that are used once or twice, an approximate division, and f64.
    // CHECK-LABEL: @others
    // CHECK-NOT: math.fma
    // CHECK: return
    func.func @others(%x: vector<4xf32>, %wide: vector<4xf64>) -> (vector<4xf32>, vector<4xf64>) {
      %nine = arith.constant dense<9.0> : vector<4xf32>
      %ten = arith.constant dense<10.0> : vector<4xf64>
      %pairs = vector.shuffle %x, %x [0, 0, 1, 1] : vector<4xf32>, vector<4xf32>
      %a = arith.divf %nine, %x : vector<4xf32>
      %b = arith.divf %a, %pairs : vector<4xf32>
      %c = arith.divf %b, %nine fastmath<afn> : vector<4xf32>
      %d = arith.divf %wide, %ten : vector<4xf64>
      return %c, %d : vector<4xf32>, vector<4xf64>
    }
  }
}
