// RUN: mlc-opt %s --split-input-file --mlc-start-loads-early | FileCheck %s

// CHECK-LABEL: func.func @short_row
// CHECK: "mlc.load"(%arg0
// CHECK-NOT: prefetch
// CHECK-NEXT: "mlc.load"(%arg1
// CHECK: linalg.reduce
// A load whose address needs the total stays behind it.
// CHECK: "mlc.load"(%arg1
#row = affine_map<(d0, d1)[s0] -> (s0 * 128 + d1)>
#weight = affine_map<(d0, d1)[s0] -> (d1)>
#none = affine_map<(d0, d1)[s0] -> ()>
module {
  module @short_row_code {
    func.func @short_row(%x: memref<128000xi64>, %w: memref<128xi64>, %y: memref<128000xi64>)
        attributes {mlc.schedule = #mlc.schedule<[1, 128], [1, 32], [1, 2]>} {
      %zero = arith.constant dense<0> : tensor<1xi64>
      %b = "mlc.block_id"() {count = affine_map<() -> (1000)>, operandSegmentSizes = array<i32: 0>} : () -> index
      %0 = "mlc.load"(%x, %b) {alignment = 16, guards = #none, offset = #row, operandSegmentSizes = array<i32: 1, 0, 1>} : (memref<128000xi64>, index) -> tensor<1x128xi64>
      %1 = linalg.reduce { arith.addi } ins(%0 : tensor<1x128xi64>) outs(%zero : tensor<1xi64>) dimensions = [1]
      %2 = "mlc.broadcast"(%1) : (tensor<1xi64>) -> tensor<1x1xi64>
      %3 = "mlc.load"(%w, %2, %b) {alignment = 16, guards = #none, offset = #weight, operandSegmentSizes = array<i32: 1, 1, 1>} : (memref<128xi64>, tensor<1x1xi64>, index) -> tensor<1x128xi64>
      %4 = "mlc.load"(%w, %b) {alignment = 16, guards = #none, offset = #weight, operandSegmentSizes = array<i32: 1, 0, 1>} : (memref<128xi64>, index) -> tensor<1x128xi64>
      %5 = arith.addi %3, %4 : tensor<1x128xi64>
      "mlc.store"(%5, %y, %b) {alignment = 16, guards = #none, offset = #row, operandSegmentSizes = array<i32: 1, 1, 1>} : (tensor<1x128xi64>, memref<128000xi64>, index) -> ()
      return
    }
  }
}

// -----

// The row is prefetched, and the weights are not. There are no registers to hold them early.
// CHECK-LABEL: func.func @long_row
// CHECK: "mlc.load"(%arg0{{.*}}prefetch = 132
// CHECK-NEXT: linalg.reduce
// CHECK: "mlc.load"(%arg1
// CHECK-NOT: prefetch
#row = affine_map<(d0, d1)[s0] -> (s0 * 32768 + d1)>
#weight = affine_map<(d0, d1)[s0] -> (d1)>
#none = affine_map<(d0, d1)[s0] -> ()>
module {
  module @long_row_code {
    func.func @long_row(%x: memref<32768000xf32>, %w: memref<32768xf32>, %y: memref<32768000xf32>)
        attributes {mlc.schedule = #mlc.schedule<[1, 32768], [1, 1024], [1, 4]>} {
      %zero = arith.constant dense<0.0> : tensor<1xf32>
      %b = "mlc.block_id"() {count = affine_map<() -> (1000)>, operandSegmentSizes = array<i32: 0>} : () -> index
      %0 = "mlc.load"(%x, %b) {alignment = 16, guards = #none, offset = #row, operandSegmentSizes = array<i32: 1, 0, 1>} : (memref<32768000xf32>, index) -> tensor<1x32768xf32>
      %1 = linalg.reduce { arith.addf } ins(%0 : tensor<1x32768xf32>) outs(%zero : tensor<1xf32>) dimensions = [1]
      %2 = "mlc.broadcast"(%1) : (tensor<1xf32>) -> tensor<1x32768xf32>
      %3 = "mlc.load"(%w, %b) {alignment = 16, guards = #none, offset = #weight, operandSegmentSizes = array<i32: 1, 0, 1>} : (memref<32768xf32>, index) -> tensor<1x32768xf32>
      %4 = arith.addf %2, %3 : tensor<1x32768xf32>
      "mlc.store"(%4, %y, %b) {alignment = 16, guards = #none, offset = #row, operandSegmentSizes = array<i32: 1, 1, 1>} : (tensor<1x32768xf32>, memref<32768000xf32>, index) -> ()
      return
    }
  }
}
