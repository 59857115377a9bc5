// Everything survives printing, parsing and bytecode.
// RUN: mlc-opt %s | mlc-opt --emit-bytecode | mlc-opt --mlir-print-local-scope | FileCheck %s

#dense = #mlc.buffer<"float32", affine_map<()[n] -> (n, 4)>, affine_map<()[n] -> (4, 1)>, 16>

// CHECK-LABEL: @graph
// CHECK-SAME: #mlc.buffer<"float32", affine_map<()[s0] -> (s0, 4)>, affine_map<()[s0] -> (4, 1)>, 16 : i64>
// CHECK-SAME: !mlc.opaque
func.func @graph(%x: tensor<?x4xf32> {mlc.buffer = #dense}, %i: tensor<2xi64>, %n: index, %object: !mlc.opaque) {
  // CHECK: "mlc.view"(%arg0, %arg2) {map = affine_map<(d0)[s0] -> (d0 - 1, 0)>, {{.*}}padded, shape = affine_map<()[s0] -> (s0 + 1)>}
  %view = "mlc.view"(%x, %n) {map = affine_map<(i)[n] -> (i - 1, 0)>, shape = affine_map<()[n] -> (n + 1)>, padded, operandSegmentSizes = array<i32: 1, 1>} : (tensor<?x4xf32>, index) -> tensor<?xf32>
  // CHECK: "mlc.gather"(%arg0, %arg1) {map = affine_map<(d0, d1) -> (d1, d0)>
  %gathered = "mlc.gather"(%x, %i) {map = affine_map<(i, row) -> (row, i)>, operandSegmentSizes = array<i32: 1, 1>} : (tensor<?x4xf32>, tensor<2xi64>) -> tensor<2xf32>
  // CHECK: "mlc.implicit_cast"(%arg0) : (tensor<?x4xf32>) -> tensor<?x4xbf16>
  %half = "mlc.implicit_cast"(%x) : (tensor<?x4xf32>) -> tensor<?x4xbf16>
  // CHECK: %[[COPY:.*]] = "mlc.materialize"(%arg0) {buffer = #mlc.buffer<
  %copy = "mlc.materialize"(%x) {buffer = #dense} : (tensor<?x4xf32>) -> tensor<?x4xf32>
  // CHECK: "mlc.scan"(%arg0) {axis = 1 : i64, combiner = "arith.mulf"}
  %scanned = "mlc.scan"(%x) {axis = 1, combiner = "arith.mulf"} : (tensor<?x4xf32>) -> tensor<?x4xf32>
  // CHECK: "mlc.scatter"(%arg1, %arg1, %arg1) {combine = "add"
  %scattered = "mlc.scatter"(%i, %i, %i) {map = affine_map<(i, k) -> (k)>, combine = "add", operandSegmentSizes = array<i32: 1, 1, 1>} : (tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<2xi64>
  // CHECK: %[[ALIAS:.*]] = "mlc.alias"(%arg0) {{.*}}offset = affine_map<() -> (0)>
  %alias = "mlc.alias"(%x) {buffer = #dense, offset = affine_map<() -> (0)>} : (tensor<?x4xf32>) -> tensor<?x4xf32>
  // CHECK: "mlc.write"(%[[COPY]], %[[ALIAS]])
  "mlc.write"(%copy, %alias) : (tensor<?x4xf32>, tensor<?x4xf32>) -> ()
  return
}

// CHECK-LABEL: @kernel
// CHECK-SAME: #mlc.domain<affine_map<()[s0] -> (s0, 4)>>
func.func private @kernel(index) attributes {mlc.domain = #mlc.domain<affine_map<()[n] -> (n, 4)>>}

!tile = tensor<8xf32, #mlc.layout<[2], [4], [1]>>

// CHECK-LABEL: @tiles
// CHECK-SAME: #mlc.schedule<[8, 1], [4, 1], [2, 1]>
func.func @tiles(%buffer: memref<64xf32>, %one: tensor<1xf32>) attributes {mlc.schedule = #mlc.schedule<[8, 1], [4, 1], [2, 1]>} {
  // CHECK: %[[BLOCK:.*]] = "mlc.block_id"() {count = affine_map<() -> (8)>
  %block = "mlc.block_id"() {count = affine_map<() -> (8)>, operandSegmentSizes = array<i32: 0>} : () -> index
  // CHECK: %[[INDEX:.*]] = "mlc.index"(%[[BLOCK]]) {map = affine_map<(d0)[s0] -> (d0 + s0)>
  %index = "mlc.index"(%block) {map = affine_map<(i)[b] -> (i + b)>, operandSegmentSizes = array<i32: 1>} : (index) -> tensor<8xi64>
  // CHECK: %[[MASK:.*]] = "mlc.mask"() {guards = affine_map<(d0) -> (d0 - 9)>
  %mask = "mlc.mask"() {guards = affine_map<(i) -> (i - 9)>, operandSegmentSizes = array<i32: 0>} : () -> tensor<8xi1>
  // CHECK: "mlc.check"(%[[MASK]]) {fault = "index"}
  "mlc.check"(%mask) {fault = "index"} : (tensor<8xi1>) -> ()
  // CHECK: "mlc.broadcast"(%arg1) : (tensor<1xf32>) -> tensor<8x2xf32>
  %wide = "mlc.broadcast"(%one) : (tensor<1xf32>) -> tensor<8x2xf32>
  // CHECK: %[[TILE:.*]] = "mlc.load"(%arg0, %[[INDEX]]) {{.*}} -> tensor<8xf32, #mlc.layout<[2], [4], [1]>>
  %tile = "mlc.load"(%buffer, %index) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> ()>, alignment = 16, operandSegmentSizes = array<i32: 1, 1, 0>} : (memref<64xf32>, tensor<8xi64>) -> !tile
  // CHECK: "mlc.store"(%[[TILE]], %arg0) {alignment = 4 : i64, guards = affine_map<(d0) -> (-d0 + 5)>
  "mlc.store"(%tile, %buffer) {offset = affine_map<(i) -> (i)>, guards = affine_map<(i) -> (5 - i)>, alignment = 4, operandSegmentSizes = array<i32: 1, 1, 0>} : (!tile, memref<64xf32>) -> ()
  return
}

// Unused pure ops go, and the ops with effects stay.
// RUN: mlc-opt %s --canonicalize | FileCheck %s --check-prefix=EFFECTS --implicit-check-not=mlc.view \
// RUN:   --implicit-check-not=mlc.gather --implicit-check-not=mlc.implicit_cast --implicit-check-not=mlc.broadcast
// EFFECTS: mlc.materialize
// EFFECTS: mlc.scatter
// EFFECTS: mlc.write
// EFFECTS: mlc.check
// EFFECTS: mlc.store
