// RUN: mlc-opt %s --split-input-file --verify-diagnostics --mlc-assign-layouts | FileCheck %s

module {
  module @code {
    // Neighbouring threads lie along the axis of the wider vector: the last list has their strides.
    // CHECK-LABEL: @along_columns
    // CHECK: dense<1.000000e+00> : tensor<2x1xf32, [[LAYOUT:#mlc.layout<\[1, 4\], \[2, 32\], \[32, 1\]>]]>
    // CHECK: "mlc.broadcast"{{.*}} -> tensor<2x256xf32, [[LAYOUT]]>
    // CHECK: scf.for {{.*}} -> (tensor<2x256xf32, [[LAYOUT]]>)
    func.func @along_columns(%n: index) attributes {mlc.schedule = #mlc.schedule<[2, 256], [2, 32], [1, 4]>} {
      %ones = arith.constant dense<1.0> : tensor<2x1xf32>
      %tile = "mlc.broadcast"(%ones) : (tensor<2x1xf32>) -> tensor<2x256xf32>
      %last = scf.for %i = %n to %n step %n iter_args(%carried = %tile) -> tensor<2x256xf32> {
        scf.yield %carried : tensor<2x256xf32>
      }
      return
    }
  }

  module @rows_code {
    // CHECK-LABEL: @along_rows
    // CHECK: tensor<32x4xf32, #mlc.layout<[4, 1], [8, 4], [1, 8]>>
    func.func @along_rows() attributes {mlc.schedule = #mlc.schedule<[32, 4], [8, 4], [4, 1]>} {
      %tile = arith.constant dense<1.0> : tensor<32x4xf32>
      return
    }
  }

  module @transpose_code {
    // Only the load that runs down the tile is read in the other layout.
    // CHECK-LABEL: func.func @transpose(
    // CHECK-NEXT: %[[DOWN:.*]] = "mlc.load"{{.*}} #mlc.layout<[1, 1], [32, 4], [1, 32]>>
    // CHECK-NEXT: %[[MOVED:.*]] = "mlc.convert_layout"(%[[DOWN]]){{.*}} -> tensor<32x32xf32, [[OWN:#mlc.layout<.1, 1., .4, 32., .32, 1.>]]>
    // CHECK-NEXT: %[[ACROSS:.*]] = "mlc.load"{{.*}} [[OWN]]>
    // CHECK-NEXT: arith.addf %[[MOVED]], %[[ACROSS]]
    func.func @transpose(%x: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[32, 32], [4, 32], [1, 1]>} {
      %down = "mlc.load"(%x) {offset = affine_map<(i, j) -> (i + 32 * j)>, guards = affine_map<(i, j) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<32x32xf32>
      %across = "mlc.load"(%x) {offset = affine_map<(i, j) -> (32 * i + j)>, guards = affine_map<(i, j) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<1024xf32>) -> tensor<32x32xf32>
      %sum = arith.addf %down, %across : tensor<32x32xf32>
      return
    }
  }

  // In a reduction, a store that runs down is converted too. One that runs across is not.
  // CHECK-LABEL: @crossed_store
  // CHECK: %[[MOVED:.*]] = "mlc.convert_layout"{{.*}} -> tensor<32x32xf32, #mlc.layout<[1, 1], [32, 8], [1, 32]>>
  // CHECK-NEXT: "mlc.store"(%[[MOVED]],
  // CHECK-NEXT: "mlc.store"(%cst,
  module @crossed {
    func.func @crossed_store(%x: memref<1024xf32>) attributes {mlc.schedule = #mlc.schedule<[32, 32], [32, 8], [1, 4]>} {
      %tile = arith.constant dense<1.0> : tensor<32x32xf32>
      %zeros = arith.constant dense<0.0> : tensor<32xf32>
      %sums = linalg.reduce { arith.addf } ins(%tile : tensor<32x32xf32>) outs(%zeros : tensor<32xf32>) dimensions = [1]
      "mlc.store"(%tile, %x) {offset = affine_map<(i, j) -> (i + 32 * j)>, guards = affine_map<(i, j) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<32x32xf32>, memref<1024xf32>) -> ()
      "mlc.store"(%tile, %x) {offset = affine_map<(i, j) -> (32 * i + j)>, guards = affine_map<(i, j) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<32x32xf32>, memref<1024xf32>) -> ()
      return
    }
  }

  // CHECK-LABEL: @no_tile_program
  // CHECK-NEXT: : tensor<32x4xf32>{{$}}
  func.func @no_tile_program() {
    %tensor = arith.constant dense<1.0> : tensor<32x4xf32>
    return
  }
}

// -----

module {
  module @code {
    func.func @kernel() attributes {mlc.schedule = #mlc.schedule<[8, 1], [8, 1], [1, 1]>} {
      // expected-error @below {{tensor<4x1xf32> does not fit the tile [8, 1]}}
      %tile = arith.constant dense<1.0> : tensor<4x1xf32>
      return
    }
  }
}

// -----

module {
  module @code {
    func.func @kernel() attributes {mlc.schedule = #mlc.schedule<[2, 1], [2, 1], [1, 1]>} {
      // expected-error @below {{a constant tile must hold one value throughout}}
      %tile = arith.constant dense<[[1.0], [2.0]]> : tensor<2x1xf32>
      return
    }
  }
}
