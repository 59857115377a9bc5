// RUN: mlc-opt %s --split-input-file --verify-diagnostics --mlc-assign-layouts --mlc-tile-to-vector \
// RUN:   | FileCheck %s --implicit-check-not='"mlc.'

#row = affine_map<(i, j) -> (i)>
#column = affine_map<(i, j) -> (j)>
#always = affine_map<(i, j) -> ()>

module {
  module @blocks_code {
    // A CPU needs no alignment for a wide access.
    // CHECK-LABEL: func.func @blocks
    // CHECK-SAME: %arg2: memref<i32>, %[[FIRST:.*]]: index, %[[STOP:.*]]: index)
    // CHECK: scf.for %{{.*}} = %[[FIRST]] to %[[STOP]]
    // CHECK: %[[TILE:.*]] = vector.load {{.*}}alignment = 4{{.*}} vector<16xf32>
    // CHECK: vector.store %[[TILE]]
    func.func @blocks(%x: memref<1024xf32>, %y: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[16, 1], [1, 1], [16, 1]>} {
      %tile = "mlc.load"(%x) {offset = affine_map<(i, j) -> (i + 1)>, guards = #always, alignment = 4, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<16x1xf32>
      "mlc.store"(%tile, %y) {offset = #row, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<16x1xf32>, memref<1024xf32>) -> ()
      return
    }
  }

  module @strided_code {
    // CHECK-LABEL: func.func @strided
    // CHECK-COUNT-16: vector.load {{.*}} vector<1xf32>
    func.func @strided(%x: memref<1024xf32>, %y: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[16, 1], [1, 1], [16, 1]>} {
      %tile = "mlc.load"(%x) {offset = affine_map<(i, j) -> (2 * i)>, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<16x1xf32>
      "mlc.store"(%tile, %y) {offset = #row, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<16x1xf32>, memref<1024xf32>) -> ()
      return
    }
  }

  module @tail_code {
    // CHECK-LABEL: func.func @tail
    // CHECK: vector.maskedload
    // CHECK: vector.maskedstore
    func.func @tail(%x: memref<1024xf32>, %y: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[16, 1], [1, 1], [16, 1]>} {
      %tile = "mlc.load"(%x) {offset = #row, guards = affine_map<(i, j) -> (10 - i)>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<16x1xf32>
      "mlc.store"(%tile, %y) {offset = #row, guards = affine_map<(i, j) -> (10 - i)>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<16x1xf32>, memref<1024xf32>) -> ()
      return
    }
  }

  module @tree_code {
    // CHECK-LABEL: func.func @tree
    // CHECK: arith.addf {{.*}} vector<4xf32>
    // CHECK: arith.addf {{.*}} vector<2xf32>
    // CHECK: arith.addf {{.*}} vector<1xf32>
    func.func @tree(%x: memref<1024xf32>, %y: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[1, 8], [1, 1], [1, 8]>} {
      %tile = "mlc.load"(%x) {offset = #column, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<1x8xf32>
      %zero = arith.constant dense<0.0> : tensor<1xf32>
      %sum = linalg.reduce { arith.addf } ins(%tile : tensor<1x8xf32>) outs(%zero : tensor<1xf32>) dimensions = [1]
      %result = "mlc.broadcast"(%sum) : (tensor<1xf32>) -> tensor<1x1xf32>
      "mlc.store"(%result, %y) {offset = #row, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<1x1xf32>, memref<1024xf32>) -> ()
      return
    }
  }

  module @bad_divisor_code {
    // CHECK-LABEL: func.func @bad_divisor
    // CHECK: %[[FAILED:.*]] = vector.reduction <or>
    // CHECK: scf.if %[[FAILED]]
    // CHECK: %[[STATUS:.*]] = arith.ori
    // CHECK: memref.store %[[STATUS]], %arg1[]
    func.func @bad_divisor(%flags: memref<1024xi8>) attributes {mlc.schedule = #mlc.schedule<[16, 1], [1, 1], [16, 1]>} {
      %tile = "mlc.load"(%flags) {offset = #row, guards = #always, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xi8>) -> tensor<16x1xi1>
      "mlc.check"(%tile) {fault = "division"} : (tensor<16x1xi1>) -> ()
      return
    }
  }
}

// -----

module {
  module @code {
    // expected-error @below {{a schedule for a CPU must have threads [1, 1]}}
    func.func @kernel() attributes {mlc.schedule = #mlc.schedule<[32, 1], [32, 1], [1, 1]>} {
      return
    }
  }
}
