// RUN: mlc-opt %s --mlc-pipeline-dots --mlc-assign-dot-layouts | sed 's/ : i64//g' | FileCheck %s

#one = affine_map<() -> (1)>
#none = affine_map<(i, j) -> ()>
!half = memref<8192xbf16>
!tile = tensor<64x64xbf16>
!sum = tensor<64x64xf32>

module attributes {mlc.target = "sm_90"} {
  // Each vector is as long as the columns' alignment allows. Odd columns are stored as they lie.
  // CHECK: "mlc.store"{{.*}}#mlc.warp_column_layout<4, 8>>
  // CHECK: "mlc.store"{{.*}}#mlc.warp_column_layout<4, 2>>
  // CHECK: "mlc.store"{{.*}}#mlc.warp_layout<4, 4, 2>>
  module @columns_code attributes {mlc.blocks = #one} {
    func.func @columns(%x: !half, %a: !half, %b: !half, %c: !half)
        attributes {mlc.dot_schedule = #mlc.dot_schedule<"wgmma", [64, 64, 64], 4, 1, 2, 1>} {
      %zeros = arith.constant dense<0.0> : !sum
      %t = "mlc.load"(%x) {alignment = 16, guards = #none, offset = affine_map<(i, j) -> (i * 64 + j)>, operandSegmentSizes = array<i32: 1, 0, 0>} : (!half) -> !tile
      %sum = "mlc.dot"(%t, %t, %zeros) {operandSegmentSizes = array<i32: 1, 1, 1>} : (!tile, !tile, !sum) -> !sum
      %y = arith.truncf %sum : !sum to !tile
      "mlc.store"(%y, %a) {alignment = 16, guards = #none, offset = affine_map<(i, j) -> (i + j * 64)>, operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile, !half) -> ()
      "mlc.store"(%y, %b) {alignment = 16, guards = #none, offset = affine_map<(i, j) -> (i + j * 66)>, operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile, !half) -> ()
      "mlc.store"(%y, %c) {alignment = 16, guards = #none, offset = affine_map<(i, j) -> (i + j * 65)>, operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile, !half) -> ()
      return
    }
  }
}
