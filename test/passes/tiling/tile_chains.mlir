// DEFINE: %{tile} = mlc-opt --mlc-tile --canonicalize --cse --mlir-print-local-scope
// RUN: %{tile} %s | FileCheck %s
// RUN: %{tile} %s --mlc-pipeline-dots | FileCheck %s --check-prefix=DEFERRED
// With two stages, the last dots are not put off.
// RUN: sed 's/8, 1, 4, 1>/8, 1, 2, 1>/' %s | %{tile} --mlc-pipeline-dots | FileCheck %s --check-prefix=IN-ORDER
// RUN: sed 's/(%%1, %%3) {mlc.order/(%%other, %%3) {mlc.order/' %s | not %{tile} 2>&1 | FileCheck %s --check-prefix=APART
// APART: chained matmuls share a kernel only if they share their scores and keys

// Each tile of a step serves two dots.
// CHECK: scf.for
// CHECK: %[[Q:.*]] = "mlc.load_box"(%arg1
// CHECK: %[[G:.*]] = "mlc.load_box"(%arg3
// CHECK-NOT: mlc.load_box
// CHECK: "mlc.dot"(%{{.*}}, %[[Q]],
// CHECK: "mlc.dot"(%{{.*}}, %[[G]],
// CHECK: "mlc.dot"(%{{.*}}, %[[G]], {{.*}}stage = 1 : i64, transposed
// CHECK: "mlc.dot"(%{{.*}}, %[[Q]], {{.*}}stage = 1 : i64, transposed

// DEFERRED: scf.for
// DEFERRED-COUNT-2: "mlc.staged_dot"
// DEFERRED: scf.for
// DEFERRED-COUNT-2: "mlc.staged_dot"
// DEFERRED-COUNT-2: "mlc.held_dot"
// DEFERRED: "mlc.finish_dots"{{.*}}pending = 2
// DEFERRED: arith.mulf
// DEFERRED: scf.yield

// The first held dot starts before the second scores are waited for.
// IN-ORDER: %[[S:.*]] = "mlc.staged_dot"
// IN-ORDER: %[[D:.*]] = "mlc.staged_dot"
// IN-ORDER: "mlc.finish_dots"(%[[S]]) {pending = 1
// IN-ORDER: "mlc.held_dot"
// IN-ORDER: "mlc.finish_dots"(%[[D]]) {pending = 1
// IN-ORDER: arith.mulf
// IN-ORDER: "mlc.held_dot"
// IN-ORDER-NOT: _dot"

#x = #mlc.buffer<"bfloat16", affine_map<() -> (40, 1024, 64)>, affine_map<() -> (65536, 64, 1)>, 16>
#y = #mlc.buffer<"float32", affine_map<() -> (40, 1024, 64)>, affine_map<() -> (65536, 64, 1)>, 16>
!x = tensor<40x1024x64xbf16>
!v = tensor<40x64x1024xbf16>
!s = tensor<40x1024x1024xf32>
!y = tensor<40x1024x64xf32>
#each = affine_map<(b, i, j) -> (b, i, j)>
#turned = affine_map<(b, i, j) -> (b, j, i)>
#shape = affine_map<() -> (40, 64, 1024)>
#all = affine_map<(b, i, j) -> ()>

module attributes {mlc.target = "sm_90"} {
  func.func private @gradients(%k: !x {mlc.buffer = #x}, %q: !x {mlc.buffer = #x}, %v: !x {mlc.buffer = #x}, %g: !x {mlc.buffer = #x}) -> (!y {mlc.buffer = #y}, !y {mlc.buffer = #y})
      attributes {mlc.domain = #mlc.domain<affine_map<() -> (40960, 64)>>, mlc.dot_schedule = #mlc.dot_schedule<"wgmma", [128, 64, 32], 8, 1, 4, 1>} {
    %other = "mlc.scores"(%k, %g) : (!x, !x) -> !s
    %1 = "mlc.scores"(%k, %q) : (!x, !x) -> !s
    %2 = "mlc.scores"(%v, %g) : (!x, !x) -> !s
    %3 = "mlc.view"(%g) {map = #turned, operandSegmentSizes = array<i32: 1, 0>, shape = #shape} : (!x) -> !v
    %4 = "mlc.view"(%q) {map = #turned, operandSegmentSizes = array<i32: 1, 0>, shape = #shape} : (!x) -> !v
    %empty = tensor.empty() : !s
    %5 = linalg.generic {indexing_maps = [#each, #each, #each], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1, %2 : !s, !s) outs(%empty : !s) {
    ^bb0(%a: f32, %b: f32, %out: f32):
      %product = arith.mulf %a, %b : f32
      linalg.yield %product : f32
    } -> !s
    %6 = "mlc.chained_matmul"(%1, %3) {mlc.order = [[0, 1, 2, 3]], visible = #all} : (!s, !v) -> !y
    %7 = "mlc.chained_matmul"(%5, %4) {mlc.order = [[0, 1, 2, 3]], visible = #all} : (!s, !v) -> !y
    return %6, %7 : !y, !y
  }
}
