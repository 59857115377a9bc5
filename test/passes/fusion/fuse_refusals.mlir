// What must not share a kernel, and the reason that is recorded.
// RUN: mlc-opt %s --split-input-file --verify-diagnostics --convert-elementwise-to-linalg \
// RUN:   --linalg-generalize-named-ops --mlc-bind-sizes --mlc-tensor-ops-to-views \
// RUN:   --mlc-materialize-results --mlc-fuse=target=sm_90 | FileCheck %s

// CHECK-LABEL: @sum_of_sums
// CHECK-NEXT: %[[ROWS:.*]] = call
// CHECK-NEXT: call {{.*}}%[[ROWS]]{{.*}}"{{[a-z0-9_]+}}: their reductions are over different sizes"
func.func @sum_of_sums(%x: tensor<4x8xf32>) -> tensor<f32> {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %zero = arith.constant dense<0.0> : tensor<f32>
  %rows = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%zeros : tensor<4xf32>) dimensions = [1]
  %all = linalg.reduce { arith.addf } ins(%rows : tensor<4xf32>) outs(%zero : tensor<f32>) dimensions = [0]
  return %all : tensor<f32>
}

// -----

// CHECK-LABEL: @slice_of_a_result
// CHECK-NEXT: %[[SUMS:.*]] = call
// CHECK-NEXT: call {{.*}}%[[SUMS]]{{.*}}"{{[a-z0-9_]+}}: they have different numbers of elements"
func.func @slice_of_a_result(%x: tensor<4x8xf32>) -> tensor<3xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%zeros : tensor<4xf32>) dimensions = [1]
  %part = tensor.extract_slice %sums[1] [3] [1] : tensor<4xf32> to tensor<3xf32>
  return %part : tensor<3xf32>
}

// -----

// CHECK-LABEL: @other_rows
// CHECK-NEXT: %[[POWERS:.*]] = call
// CHECK-NEXT: call {{.*}}%[[POWERS]]{{.*}}"{{[a-z0-9_]+}}: one reads elements of the other that another block computes"
func.func @other_rows(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %powers = math.exp %x : tensor<8x8xf32>
  %mirrored = linalg.transpose ins(%powers : tensor<8x8xf32>) outs(%x : tensor<8x8xf32>) permutation = [1, 0]
  %y = arith.addf %powers, %mirrored : tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

#dense = #mlc.buffer<"float32", affine_map<() -> (8)>, affine_map<() -> (1)>, 16>
func.func private @library(tensor<8xf32>) -> (tensor<8xf32> {mlc.buffer = #dense}) attributes {mlc.library = "aten.flip.default"}

// CHECK-LABEL: @around_a_call
// CHECK-NEXT: call @pointwise
// CHECK-NEXT: call @library
// CHECK-NEXT: call @pointwise{{.*}}"{{[a-z0-9_]+}}: a library call or another kernel must run between them"
func.func @around_a_call(%x: tensor<8xf32>) -> tensor<8xf32> {
  %power = math.exp %x : tensor<8xf32>
  %before = "mlc.materialize"(%power) {buffer = #dense} : (tensor<8xf32>) -> tensor<8xf32>
  %after = call @library(%before) : (tensor<8xf32>) -> tensor<8xf32>
  %y = arith.addf %before, %after : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func private @overwrite(tensor<8xf32>) attributes {mlc.library = "aten.zero_.default", mlc.mutates}

// These would be siblings, but they see different values.
// CHECK-LABEL: @across_a_mutation
// CHECK-NEXT: call @pointwise_sin
// CHECK-NEXT: call @overwrite
// CHECK-NEXT: call @pointwise_cos
func.func @across_a_mutation(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %sin = math.sin %x : tensor<8xf32>
  %early = "mlc.materialize"(%sin) {buffer = #mlc.buffer<"float32", affine_map<() -> (8)>, affine_map<() -> (1)>, 16>} : (tensor<8xf32>) -> tensor<8xf32>
  call @overwrite(%x) : (tensor<8xf32>) -> ()
  %cos = math.cos %x : tensor<8xf32>
  return %early, %cos : tensor<8xf32>, tensor<8xf32>
}

// -----

#dense = #mlc.buffer<"float32", affine_map<() -> (8)>, affine_map<() -> (1)>, 16>

// Reversing in place would overwrite elements before they are read.
// CHECK-LABEL: @reverse_in_place
// CHECK-NEXT: %[[COPY:.*]] = call
// CHECK-NEXT: call {{.*}}%[[COPY]]{{.*}}"{{[a-z0-9_]+}}: one reads elements of the other that another block computes"
func.func @reverse_in_place(%x: tensor<8xf32>) {
  %y = "mlc.view"(%x) {map = affine_map<(i) -> (7 - i)>, shape = affine_map<() -> (8)>, operandSegmentSizes = array<i32: 1, 0>} : (tensor<8xf32>) -> tensor<8xf32>
  %stored = "mlc.materialize"(%y) {buffer = #dense} : (tensor<8xf32>) -> tensor<8xf32>
  "mlc.write"(%stored, %x) : (tensor<8xf32>, tensor<8xf32>) -> ()
  return
}

// -----

#half = #mlc.buffer<"float32", affine_map<() -> (4)>, affine_map<() -> (1)>, 4>

// CHECK-LABEL: @shift_in_place
// CHECK: call
// CHECK: call {{.*}}"{{[a-z0-9_]+}}: it overwrites memory that the other reads"
func.func @shift_in_place(%x: tensor<8xf32>) {
  %head = tensor.extract_slice %x[0] [4] [1] : tensor<8xf32> to tensor<4xf32>
  %stored = "mlc.materialize"(%head) {buffer = #half} : (tensor<4xf32>) -> tensor<4xf32>
  %middle = "mlc.alias"(%x) {buffer = #half, offset = affine_map<() -> (1)>} : (tensor<8xf32>) -> tensor<4xf32>
  "mlc.write"(%stored, %middle) : (tensor<4xf32>, tensor<4xf32>) -> ()
  return
}

// -----

#rows = #mlc.buffer<"float32", affine_map<() -> (4)>, affine_map<() -> (1)>, 16>

// CHECK-LABEL: @accumulate_in_place
// CHECK-NEXT: call @reduce
// CHECK-NEXT: call {{.*}}"{{[a-z0-9_]+}}: a value that a whole row of threads reads would be overwritten"
func.func @accumulate_in_place(%x: tensor<4x64xf32>, %totals: tensor<4xf32>) {
  %sums = linalg.reduce { arith.addf } ins(%x : tensor<4x64xf32>) outs(%totals : tensor<4xf32>) dimensions = [1]
  %stored = "mlc.materialize"(%sums) {buffer = #rows} : (tensor<4xf32>) -> tensor<4xf32>
  "mlc.write"(%stored, %totals) : (tensor<4xf32>, tensor<4xf32>) -> ()
  return
}

// -----

func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) {
  // expected-error @below {{the source of 'mlc.write' must be an 'mlc.materialize'}}
  "mlc.write"(%y, %x) : (tensor<8xf32>, tensor<8xf32>) -> ()
  return
}

// -----

// CHECK-LABEL: @sum_of_a_scan
// CHECK-NEXT: call
// CHECK-NEXT: call {{.*}}"{{[a-z0-9_]+}}: a scan shares a kernel only with scans of the same size"
func.func @sum_of_a_scan(%x: tensor<4x8xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  %totals = "mlc.scan"(%x) {axis = 1, combiner = "arith.addf"} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = linalg.reduce { arith.addf } ins(%totals : tensor<4x8xf32>) outs(%start : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}

// -----

// CHECK-LABEL: @crossed_scans
// CHECK-NEXT: call
// CHECK-NEXT: call {{.*}}mlc.refusals
func.func @crossed_scans(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %across = "mlc.scan"(%x) {axis = 1, combiner = "arith.addf"} : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %down = "mlc.scan"(%across) {axis = 0, combiner = "arith.addf"} : (tensor<8x8xf32>) -> tensor<8x8xf32>
  return %down : tensor<8x8xf32>
}

// -----

// The sizes match, but any block may write the element that another reads.
// CHECK-LABEL: @after_a_scatter
// CHECK-NEXT: call @pointwise_scatter
// CHECK-NEXT: call @pointwise_exp{{.*}}"{{[a-z0-9_]+}}: a scatter may write to any element"
func.func @after_a_scatter(%table: tensor<4xf32>, %x: tensor<4xf32>, %i: tensor<4xi64>) -> tensor<4xf32> {
  %scattered = "mlc.scatter"(%x, %table, %i) {map = affine_map<(i, k) -> (k)>, combine = "add", operandSegmentSizes = array<i32: 1, 1, 1>} : (tensor<4xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
  %y = math.exp %scattered : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// Each view makes the index three times as long, so the chain is cut by storing one of them.
// CHECK-LABEL: @long_chain_of_views
// CHECK-NEXT: %[[MIDDLE:.*]] = call
// CHECK-NEXT: call {{.*}}%[[MIDDLE]]{{.*}}"{{[a-z0-9_]+}}: one reads elements of the other that another block computes"
// CHECK-NEXT: return
#all = affine_map<() -> (210)>
#by_11 = affine_map<(i) -> ((i mod 11 * 19 + i floordiv 11 + i floordiv 7) mod 210)>
func.func @long_chain_of_views(%v0: tensor<210xf32>) -> tensor<210xf32> {
  %v1 = "mlc.view"(%v0) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  %v2 = "mlc.view"(%v1) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  %v3 = "mlc.view"(%v2) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  %v4 = "mlc.view"(%v3) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  %v5 = "mlc.view"(%v4) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  %v6 = "mlc.view"(%v5) {map = #by_11, shape = #all, operandSegmentSizes = array<i32: 1, 0>} : (tensor<210xf32>) -> tensor<210xf32>
  return %v6 : tensor<210xf32>
}

// -----

// In one kernel, eight rows' blocks would compute all the sines.
// CHECK-LABEL: @faster_apart
// CHECK: "{{[a-z0-9_]+}}: the cost model finds them faster apart"
func.func @faster_apart(%x: tensor<8x2097152xf32>) -> (tensor<8x2097152xf32>, tensor<8xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %y = math.sin %x : tensor<8x2097152xf32>
  %sums = linalg.reduce { arith.addf } ins(%y : tensor<8x2097152xf32>) outs(%zeros : tensor<8xf32>) dimensions = [1]
  return %y, %sums : tensor<8x2097152xf32>, tensor<8xf32>
}
