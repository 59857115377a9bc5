// RUN: mlc-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @below {{'mlc.block_id' op expects 'count' to have 1 results, not 2}}
  %0 = "mlc.block_id"() {count = affine_map<() -> (2, 2)>, operandSegmentSizes = array<i32: 0>} : () -> index
  return
}

// -----

func.func @f() {
  // expected-error @below {{expects a tile of i64}}
  %0 = "mlc.index"() {map = affine_map<(i) -> (i)>, operandSegmentSizes = array<i32: 0>} : () -> tensor<4xi32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{'mlc.mask' op expects a tile of i1}}
  %0 = "mlc.mask"() {guards = affine_map<(i) -> (i)>, operandSegmentSizes = array<i32: 0>} : () -> tensor<4xi8>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{cannot broadcast tensor<4xf32> to tensor<2x4xf32>}}
  %0 = "mlc.broadcast"(%x) : (tensor<4xf32>) -> tensor<2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{cannot broadcast tensor<4xf32> to tensor<f32>}}
  %0 = "mlc.broadcast"(%x) : (tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @f(%b: memref<2x4xf32>) {
  // expected-error @below {{expects a flat buffer of static size}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<2x4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%b: memref<8xi1>) {
  // expected-error @below {{expects a buffer of i8}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8xi1>) -> tensor<4xi1>
  return
}

// -----

func.func @f(%b: memref<8xf32>) {
  // expected-error @below {{expects a tile of static shape that is not empty}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @f(%b: memref<8xf32>) {
  // expected-error @below {{expects an alignment of 1, 2, 4, 8 or 16, not 0}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 0, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%b: memref<8xf32>) {
  // expected-error @below {{expects 'offset' to have 1 results, not 0}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> ()>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%b: memref<8xf32>) {
  // expected-error @below {{expects 'guards' to have 1 dimensions, not 0}}
  %0 = "mlc.load"(%b) {offset = affine_map<(i) -> (i)>, guards = affine_map<() -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 0, 0>} : (memref<8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%b: memref<8xf32>, %d: tensor<4xi32>) {
  // expected-error @below {{expects a displacement of i64 and rank 1}}
  %0 = "mlc.load"(%b, %d) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (memref<8xf32>, tensor<4xi32>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%b: memref<8xf32>, %d: tensor<2xi64>) {
  // expected-error @below {{expects a displacement that broadcasts to the tile}}
  %0 = "mlc.load"(%b, %d) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (memref<8xf32>, tensor<2xi64>) -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %b: memref<8xf16>) {
  // expected-error @below {{'mlc.store' op expects a buffer of f32}}
  "mlc.store"(%x, %b) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<4xf32>, memref<8xf16>) -> ()
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{'mlc.check' op expects a tile of i1}}
  "mlc.check"(%x) {fault = "index"} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @f(%x: tensor<4xi1>) {
  // expected-error @below {{does not know the fault 'overflow'}}
  "mlc.check"(%x) {fault = "overflow"} : (tensor<4xi1>) -> ()
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %b: memref<8xf32>, %i: tensor<2xi64>) {
  // expected-error @below {{expects offsets of the tile's shape}}
  "mlc.store_at"(%x, %b, %i) {combine = "add"} : (tensor<4xf32>, memref<8xf32>, tensor<2xi64>) -> ()
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>, %carry: tensor<2x4xf32>) {
  // expected-error @below {{expects a tile of rank 2, and a carry of one column}}
  %0:2 = "mlc.prefix"(%x, %carry) {combiner = "arith.addf"} : (tensor<2x4xf32>, tensor<2x4xf32>) -> (tensor<2x4xf32>, tensor<2x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>, %carry: tensor<2x1xf32>) {
  // expected-error @below {{expects its results to have its operands' types}}
  %0:2 = "mlc.prefix"(%x, %carry) {combiner = "arith.addf"} : (tensor<2x4xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>, tensor<2x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @below {{expects one shape, of rank 2}}
  %0 = "mlc.convert_layout"(%x) : (tensor<2x4xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @stash_of_another_shape(%tile: tensor<1x8xf32>) {
  // expected-error @below {{expects a stash of the tile's shape and element type}}
  %0 = "mlc.stash"(%tile) : (tensor<1x8xf32>) -> memref<1x4xf32>
  return
}

// -----

func.func @unstash_of_another_type(%stash: memref<1x8xf16>) {
  // expected-error @below {{expects a stash of the tile's shape and element type}}
  %0 = "mlc.unstash"(%stash) : (memref<1x8xf16>) -> tensor<1x8xf32>
  return
}

// -----

func.func @philox_of_two_types(%key: i64, %positions: tensor<1x8xi64>) {
  // expected-error @below {{expects its operands and its result to have one type}}
  %0 = "mlc.philox"(%key, %positions) : (i64, tensor<1x8xi64>) -> tensor<1x8xi64>
  return
}

// -----

func.func @philox_of_narrow_integers(%key: i32) {
  // expected-error @below {{expects i64, or a tile of i64}}
  %0 = "mlc.philox"(%key, %key) : (i32, i32) -> i32
  return
}

// -----

func.func @index_of_floats(%buffer: memref<8xf32>, %offset: index) {
  // expected-error @below {{expects a flat buffer of i32}}
  %0 = "mlc.load_index"(%buffer, %offset) {limit = 4} : (memref<8xf32>, index) -> index
  return
}

// -----

func.func @greatest_of_floats(%tile: tensor<8x1xf32>) {
  // expected-error @below {{expects a tile of i64}}
  %0 = "mlc.thread_max"(%tile) {limit = 4} : (tensor<8x1xf32>) -> index
  return
}

// -----

func.func @half_a_band(%tile: tensor<32x16xf32>, %buffer: memref<16xf32>) {
  // expected-error @below {{expects f32, a multiple of 64 rows, and 16, 32 or 64 columns}}
  "mlc.store_sums"(%tile, %buffer) {alignment = 16, guards = affine_map<(i, j) -> ()>, offset = affine_map<(i, j) -> (j)>, operandSegmentSizes = array<i32: 1, 1, 0>} : (tensor<32x16xf32>, memref<16xf32>) -> ()
  return
}
