// A second run changes nothing.
// RUN: mlc-opt %S/../../Inputs/tiled_products.mlir --mlc-pipeline-dots --mlc-pipeline-dots \
// RUN:   --mlir-print-local-scope | FileCheck %s --implicit-check-not='"mlc.dot"' \
// RUN:   --implicit-check-not=mlc.wait --implicit-check-not=mlc.signal --implicit-check-not=multicast

// One block stays on each SM. A ring lies as its operand does in memory.
// CHECK-LABEL: module @boxes_code attributes {mlc.blocks = affine_map<() -> (132)>, mlc.persistent = 2 : i64}
// CHECK: %[[X:.*]] = "mlc.ring"() {swizzle = 128 : i64, transposed = false} {{.*}}<3x64x64xbf16, 3>
// CHECK: %[[W:.*]] = "mlc.ring"() {swizzle = 128 : i64, transposed = true}
// CHECK: "mlc.block_count"() {limit = 512 : i64, step = 2 : i64}
// Two boxes fill a stage, and four warps in each of two blocks free it.
// CHECK: %[[FULL:.*]] = "mlc.barriers"() {arrivals = 2 : i64} : () -> memref<3xi64, 3>
// CHECK: %[[EMPTY:.*]] = "mlc.barriers"() {arrivals = 8 : i64} : () -> memref<3xi64, 3>
// CHECK: %[[TURNS:.*]] = "mlc.barriers"() {arrivals = 4 : i64} : () -> memref<2xi64, 3>
// The residual is on its way while a team waits for its turn, and multiplies.
// CHECK: "mlc.role"
// CHECK: scf.for
// CHECK: "mlc.load"(%arg2
// CHECK: "mlc.wait"(%[[TURNS]],
// CHECK: %[[SUM:.*]] = scf.for
// CHECK: "mlc.wait"(%[[FULL]],
// CHECK: "mlc.staged_dot"(%[[X]], %[[W]],
// CHECK: "mlc.signal"(%[[EMPTY]], {{.*}} {after = "reads", cluster}
// CHECK: scf.yield
// CHECK: "mlc.signal"(%[[TURNS]], {{.*}} {after = "reads"}
// CHECK: %[[DONE:.*]] = "mlc.finish_dots"(%[[SUM]])
// CHECK: "mlc.signal"(%[[EMPTY]], {{.*}} {after = "reads", cluster}
// CHECK: "mlc.slice"(%[[DONE]])
// CHECK: "mlc.store"
// CHECK: {first = 0 : i64, registers = 232 : i64, teams = 2 : i64, threads = 128 : i64}
// Only the box that both blocks want is multicast.
// CHECK: "mlc.wait"(%[[EMPTY]],
// CHECK: "mlc.fill_box"(%arg0, %[[X]], %[[FULL]],
// CHECK: "mlc.fill_box"(%arg1, %[[W]], %[[FULL]], {{.*}} {multicast,
// The block stays until the other has given back every stage.
// CHECK: "mlc.wait"(%[[EMPTY]],
// CHECK: {first = 256 : i64, registers = 40 : i64, teams = 1 : i64, threads = 1 : i64}

// With a stage for every step, none is used again, and the producer never waits.
// CHECK-LABEL: module @loads_code attributes {mlc.blocks = affine_map<() -> (16)>}
// CHECK: %[[FULL:.*]] = "mlc.barriers"() {arrivals = 256 : i64}
// CHECK-NEXT: "mlc.role"
// CHECK: "mlc.wait"(%[[FULL]],
// CHECK: "mlc.staged_dot"({{.*}}) {copied}
// CHECK-NOT: mlc.finish_dots
// CHECK: {first = 0 : i64, registers = 0 : i64, teams = 1 : i64, threads = 128 : i64}
// CHECK: "mlc.fill_async"(%arg0
// CHECK: "mlc.signal"(%[[FULL]], {{.*}} {after = "copies"}
// CHECK: %[[NEGATED:.*]] = arith.negf
// CHECK-NEXT: "mlc.fill"(%[[NEGATED]],
// CHECK: "mlc.signal"(%[[FULL]], {{.*}} {after = "stores"}
// CHECK: {first = 128 : i64, registers = 0 : i64, teams = 1 : i64, threads = 128 : i64}

// Small blocks share an SM, so each takes one tile. A misaligned load passes through registers.
// CHECK-LABEL: module @exact_code attributes {mlc.blocks = affine_map<() -> (1024)>}
// CHECK-NOT: scf.for
// CHECK: "mlc.wait"
// One tile is both operands, and so has one ring.
// CHECK: "mlc.fill"(
// CHECK-NOT: "mlc.fill"(
// CHECK: "mlc.signal"({{.*}} {after = "stores"}

// CHECK-LABEL: module @copy_code
// CHECK-NOT: mlc.role
