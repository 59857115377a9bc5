// DEFINE: %{share} = mlc-opt --mlc-share-padded-copies --mlir-print-local-scope
// RUN: %{share} %s | FileCheck %s
// A call that may keep the copy, or write to it, must have it to itself.
// RUN: sed 's/mlc.borrows,//' %s | %{share} | FileCheck %s --check-prefix=APART
// RUN: sed 's/mlc.borrows,/& mlc.mutates,/' %s | %{share} | FileCheck %s --check-prefix=APART
// Nor does it hold the value, if the view shifts that.
// RUN: sed 's/map = #each, operand/map = affine_map<(i, j) -> (i, j + 1)>, operand/' %s | %{share} | FileCheck %s --check-prefix=APART
// APART: %[[X:.*]] = linalg.generic
// APART: "mlc.materialize"(%[[X]])

// CHECK: %[[COPY:.*]] = "mlc.materialize"{{.*}} -> tensor<4x16xf32>
// CHECK: %[[PART:.*]] = "mlc.view"(%[[COPY]]){{.*}} -> tensor<4x13xf32>
// CHECK: "mlc.materialize"(%[[PART]])
// CHECK: call @library(%[[COPY]])

#x = #mlc.buffer<"float32", affine_map<() -> (4, 13)>, affine_map<() -> (13, 1)>, 16>
#wide = #mlc.buffer<"float32", affine_map<() -> (4, 16)>, affine_map<() -> (16, 1)>, 16>
!x = tensor<4x13xf32>
!wide = tensor<4x16xf32>
#each = affine_map<(i, j) -> (i, j)>

func.func private @library(!wide) -> (!wide {mlc.buffer = #wide}) attributes {mlc.borrows, mlc.library = "aten.sin.default"}

func.func @main(%arg: !x {mlc.buffer = #x}) -> (!x, !wide) {
  %empty = tensor.empty() : !x
  %x = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]} ins(%arg : !x) outs(%empty : !x) {
  ^bb0(%a: f32, %out: f32):
    %0 = math.exp %a : f32
    linalg.yield %0 : f32
  } -> !x
  %other = "mlc.materialize"(%x) {buffer = #x} : (!x) -> !x
  %view = "mlc.view"(%x) {map = #each, operandSegmentSizes = array<i32: 1, 0>, padded, shape = affine_map<() -> (4, 16)>} : (!x) -> !wide
  %copy = "mlc.materialize"(%view) {buffer = #wide} : (!wide) -> !wide
  %y = call @library(%copy) : (!wide) -> !wide
  return %other, %y : !x, !wide
}
