// DEFINE: %{tile} = mlc-opt --mlc-tile --canonicalize --cse --mlir-print-local-scope
// RUN: %{tile} %s | FileCheck %s
// RUN: %{tile} %s --mlc-pipeline-dots | FileCheck %s --check-prefix=ROLES
// RUN: sed 's/"wgmma"/"mma"/' %s | %{tile} --mlc-pipeline-dots \
// RUN:   | FileCheck %s --check-prefix=IN-ORDER --implicit-check-not=finish_dots --implicit-check-not=warpgroup_id
// With no mask, every block takes all steps.
// RUN: sed 's/(i - j, j - i + 255)/()/' %s | %{tile} \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=affine.max --implicit-check-not=mlc.mask
// PLAIN: scf.for %{{.*}} = %c0 to %c8
// RUN: sed 's/"mlc.attention"(%%0/"mlc.attention"(%%other/' %s | not %{tile} 2>&1 | FileCheck %s --check-prefix=STORED
// STORED: the logits must be 'mlc.scores', or one pointwise function of them

// A span bounds the steps too. Each role reads it.
// RUN: sed 's/%%v: !v {mlc.buffer = #v}/&, %%n: !n {mlc.buffer = #n}/; s/%%0, %%v)/%%0, %%v, %%n, %%n)/; s/(!s, !v)/(!s, !v, !n, !n)/' %s \
// RUN:   | %{tile} --mlc-pipeline-dots | FileCheck %s --check-prefix=SPAN
// SPAN-COUNT-2: "mlc.load_index"(%arg3, {{.*}} {limit = 1024
// SPAN: "mlc.staged_dot"
// SPAN-COUNT-2: "mlc.load_index"(%arg3,
// SPAN: "mlc.fill_box"

// The peeled step and the loop each branch around the mask, a huge shift and the scaling of the sums.
// RUN: %{tile} %s | mlc-opt --emit gpu | FileCheck %s --check-prefix=RARE
// RARE: %[[ALL:.*]] = llvm.intr.expect
// RARE-NEXT: scf.if %[[ALL]] -> (vector<64xf32>) {
// RARE-NEXT: scf.yield
// RARE-NEXT: } else {
// RARE-NEXT: arith.select
// RARE-COUNT-5: llvm.intr.expect
// RARE-NOT: llvm.intr.expect
// A guard that differs in more than a constant between a thread's scores would need a test for each.
// RUN: sed 's/(i - j, j - i + 255)/((i + j) mod 61 - 1)/' %s | %{tile} | mlc-opt --emit gpu | FileCheck %s --check-prefix=ALWAYS
// ALWAYS: nvvm.wgmma.commit
// ALWAYS-NOT: llvm.intr.expect
// ALWAYS: arith.select {{.*}} vector<64xf32>

// Rows come from both ends in turn. A block's steps are those that its window reaches.
// CHECK: %[[ROW:.*]] = affine.max
// CHECK: %[[FIRST:.*]] = affine.max affine_map<()[s0] -> ({{.*}}s0 - 2{{.*}})>()[%[[ROW]]]
// CHECK: %[[Q:.*]] = "mlc.load_box"(%arg0
// CHECK: scf.for %{{.*}} = %[[FIRST]] to
// CHECK: %[[K:.*]] = "mlc.load_box"(%arg1
// CHECK: "mlc.dot"(%[[Q]], %[[K]],
// CHECK: "mlc.mask"
// CHECK: linalg.reduce
// CHECK: math.exp2 {{.*}}afn{{.*}} tensor<128x128xf32>
// CHECK: %[[V:.*]] = "mlc.load_box"(%arg2
// CHECK: %[[P:.*]] = arith.truncf
// CHECK: "mlc.dot"(%[[P]], %[[V]],
// CHECK: scf.yield
// CHECK: arith.divf
// CHECK: "mlc.store"

// The queries stay in one stage. A step's second dot starts after the next step's first, and ends
// after that step's softmax.
// ROLES: mlc.blocks = affine_map<() -> (132)>
// ROLES: %[[Q:.*]] = "mlc.ring"() {{.*}}<1x128x64xbf16, 3>
// ROLES: %[[K:.*]] = "mlc.ring"() {{.*}}<2x128x64xbf16, 3>
// ROLES: %[[V:.*]] = "mlc.ring"() {{.*}}transposed = true
// ROLES: "mlc.warpgroup_id"
// ROLES: "mlc.staged_dot"(%[[Q]], %[[K]],
// ROLES: math.exp2
// ROLES: scf.for
// ROLES: %[[SCORES:.*]] = "mlc.staged_dot"(%[[Q]], %[[K]],
// ROLES: %[[SUMS:.*]] = "mlc.held_dot"(%{{.*}}, %[[V]],
// ROLES: "mlc.finish_dots"(%[[SCORES]]) {pending = 1
// ROLES: math.exp2
// ROLES: "mlc.finish_dots"(%[[SUMS]]) :
// ROLES: scf.yield
// ROLES: "mlc.held_dot"
// ROLES: "mlc.store"
// ROLES: "mlc.fill_box"(%arg0, %[[Q]],
// ROLES: scf.for
// ROLES: "mlc.fill_box"(%arg1, %[[K]],
// ROLES: "mlc.fill_box"(%arg2, %[[V]],

// IN-ORDER: "mlc.staged_dot"
// IN-ORDER: math.exp2
// IN-ORDER: "mlc.held_dot"
// IN-ORDER-NOT: _dot"

#x = #mlc.buffer<"bfloat16", affine_map<() -> (40, 1024, 64)>, affine_map<() -> (65536, 64, 1)>, 16>
#v = #mlc.buffer<"bfloat16", affine_map<() -> (40, 64, 1024)>, affine_map<() -> (65536, 1, 64)>, 16>
#y = #mlc.buffer<"float32", affine_map<() -> (40, 1024, 64)>, affine_map<() -> (65536, 64, 1)>, 16>
#n = #mlc.buffer<"int32", affine_map<() -> (40, 8)>, affine_map<() -> (8, 1)>, 16>
!n = tensor<40x8xi32>
!x = tensor<40x1024x64xbf16>
!v = tensor<40x64x1024xbf16>
!s = tensor<40x1024x1024xf32>
!y = tensor<40x1024x64xf32>

module attributes {mlc.target = "sm_90"} {
  func.func private @window(%q: !x {mlc.buffer = #x}, %k: !x {mlc.buffer = #x}, %v: !v {mlc.buffer = #v}) -> (!y {mlc.buffer = #y})
      attributes {mlc.domain = #mlc.domain<affine_map<() -> (40960, 64)>>, mlc.dot_schedule = #mlc.dot_schedule<"wgmma", [128, 64, 128], 8, 1, 2, 1>} {
    %other = tensor.empty() : !s
    %0 = "mlc.scores"(%q, %k) : (!x, !x) -> !s
    %1:2 = "mlc.attention"(%0, %v) {mlc.order = [[0, 1, 2, 3], unit], scale = 0.125, visible = affine_map<(b, i, j) -> (i - j, j - i + 255)>} : (!s, !v) -> (!y, !y)
    %2 = "mlc.materialize"(%1#0) {buffer = #y, mlc.order = [[0, 1, 2]]} : (!y) -> !y
    return %2 : !y
  }
}
