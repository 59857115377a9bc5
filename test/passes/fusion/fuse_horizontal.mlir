// Independent kernels that are alike share a launch, however large.
// DEFINE: %{fuse} = mlc-opt %s --split-input-file --convert-elementwise-to-linalg --linalg-generalize-named-ops \
// DEFINE:   --mlc-bind-sizes --mlc-materialize-results --mlc-fuse --mlir-print-local-scope
// RUN: %{fuse} | FileCheck %s
// RUN: %{fuse} --mlc-choose-schedule --mlc-tile | FileCheck %s --check-prefix=TILED

!large = tensor<8388608xf32>
!other = tensor<4194304xf32>
#large = #mlc.buffer<"float32", affine_map<() -> (8388608)>, affine_map<() -> (1)>, 16>
#other = #mlc.buffer<"float32", affine_map<() -> (4194304)>, affine_map<() -> (1)>, 16>

// CHECK-LABEL: @updates
// CHECK-NEXT: call {{.*}}(%arg0, %arg1, %arg2)
// CHECK-NEXT: return
// Each has blocks of its own.
// TILED-LABEL: @updates
// TILED-COUNT-3: scf.for
func.func @updates(%a: !large, %b: !large, %c: !other) {
  %0 = math.exp %a : !large
  %1 = "mlc.materialize"(%0) {buffer = #large} : (!large) -> !large
  %2 = math.exp %b : !large
  %3 = "mlc.materialize"(%2) {buffer = #large} : (!large) -> !large
  %4 = math.exp %c : !other
  %5 = "mlc.materialize"(%4) {buffer = #other} : (!other) -> !other
  "mlc.write"(%1, %a) : (!large, !large) -> ()
  "mlc.write"(%3, %b) : (!large, !large) -> ()
  "mlc.write"(%5, %c) : (!other, !other) -> ()
  return
}

// -----

!parts = tensor<768x128xf32>
!sums = tensor<768xf32>

// CHECK-LABEL: @last_sums
// CHECK-NEXT: :2 = call
// CHECK-NEXT: return
func.func @last_sums(%a: !parts, %b: !parts) -> (!sums, !sums) {
  %zero = arith.constant dense<0.0> : !sums
  %0 = linalg.reduce { arith.addf } ins(%a : !parts) outs(%zero : !sums) dimensions = [1]
  %1 = linalg.reduce { arith.addf } ins(%b : !parts) outs(%zero : !sums) dimensions = [1]
  return %0, %1 : !sums, !sums
}

// -----

!row = tensor<4096xf32>
#row = #mlc.buffer<"float32", affine_map<() -> (4096)>, affine_map<() -> (1)>, 16>

// One update reads what the other overwrites, so one thread must do both.
// TILED-LABEL: @related
// TILED-NOT: scf.for
// TILED-COUNT-2: mlc.store
func.func @related(%a: !row, %b: !row) {
  %0 = math.exp %b : !row
  %1 = "mlc.materialize"(%0) {buffer = #row} : (!row) -> !row
  %2 = math.sin %a : !row
  %3 = "mlc.materialize"(%2) {buffer = #row} : (!row) -> !row
  "mlc.write"(%1, %a) : (!row, !row) -> ()
  "mlc.write"(%3, %b) : (!row, !row) -> ()
  return
}

// -----

!a = tensor<2048x2048xf32>
!b = tensor<1024x768xf32>
!c = tensor<4096x4096xf32>

// Casts of arguments share a launch, except one that is large enough to hide its own.
// CHECK-LABEL: @casts
// CHECK-DAG: :2 = call {{.*}}(%arg0, %arg1)
// CHECK-DAG: call {{.*}}(%arg2)
// TILED-LABEL: @casts
// TILED-COUNT-2: scf.for
func.func @casts(%a: !a, %b: !b, %c: !c) -> (tensor<2048x2048xbf16>, tensor<1024x768xbf16>, tensor<4096x4096xbf16>) {
  %0 = arith.truncf %a : !a to tensor<2048x2048xbf16>
  %1 = arith.truncf %b : !b to tensor<1024x768xbf16>
  %2 = arith.truncf %c : !c to tensor<4096x4096xbf16>
  return %0, %1, %2 : tensor<2048x2048xbf16>, tensor<1024x768xbf16>, tensor<4096x4096xbf16>
}
