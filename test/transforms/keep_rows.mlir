// RUN: sed s/STEPS/2/ %s | mlc-opt --mlc-keep-rows | FileCheck %s --implicit-check-not=scf.for
// A row of too many tiles stays in memory.
// RUN: sed s/STEPS/17/ %s | mlc-opt --mlc-keep-rows | FileCheck %s --check-prefix=LOOPS
// So does one of too many bytes: 14 tiles of 8 KiB fit an H100, and not an A100.
// RUN: sed s/STEPS/14/ %s | mlc-opt --mlc-keep-rows | grep -c mlc.stash | grep -x 14
// RUN: sed s/STEPS/14/ %s | mlc-opt --mlc-keep-rows=target=sm_80 | FileCheck %s --check-prefix=LOOPS
// And one that is read only once.
// RUN: sed 's/STEPS/2/; s/%again = "mlc.load"(%x/%again = "mlc.load"(%w/' %s \
// RUN:   | mlc-opt --mlc-keep-rows | FileCheck %s --check-prefix=LOOPS

// CHECK: %[[A:.*]] = "mlc.load"(%arg0
// CHECK-NEXT: %[[FIRST:.*]] = "mlc.stash"(%[[A]])
// CHECK: %[[B:.*]] = "mlc.load"(%arg0
// CHECK-NEXT: %[[SECOND:.*]] = "mlc.stash"(%[[B]])
// CHECK: linalg.reduce
// CHECK-NOT: "mlc.load"
// CHECK: "mlc.unstash"(%[[FIRST]])
// CHECK: "mlc.store"
// CHECK: "mlc.unstash"(%[[SECOND]])
// CHECK: "mlc.store"

// LOOPS: scf.for
// LOOPS-NOT: stash
// LOOPS: scf.for
// LOOPS-NOT: stash

#at = affine_map<(d0, d1)[s0] -> (s0 * 2048 + d1)>
#none = affine_map<(d0, d1)[s0] -> ()>
!tile = tensor<1x2048xf32>
!buffer = memref<65536xf32>
module {
  module @kernel_code {
    func.func @kernel(%x: !buffer, %w: !buffer, %y: !buffer)
        attributes {mlc.schedule = #mlc.schedule<[1, 2048], [1, 512], [1, 4]>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %steps = arith.constant STEPS : index
      %zeros = arith.constant dense<0.0> : !tile
      %zero = arith.constant dense<0.0> : tensor<1xf32>
      %partial = scf.for %i = %c0 to %steps step %c1 iter_args(%sum = %zeros) -> !tile {
        %tile = "mlc.load"(%x, %i) {alignment = 16, guards = #none, offset = #at, operandSegmentSizes = array<i32: 1, 0, 1>} : (!buffer, index) -> !tile
        %next = arith.addf %sum, %tile : !tile
        scf.yield %next : !tile
      }
      %total = linalg.reduce { arith.addf } ins(%partial : !tile) outs(%zero : tensor<1xf32>) dimensions = [1]
      %spread = "mlc.broadcast"(%total) : (tensor<1xf32>) -> !tile
      scf.for %i = %c0 to %steps step %c1 {
        %again = "mlc.load"(%x, %i) {alignment = 16, guards = #none, offset = #at, operandSegmentSizes = array<i32: 1, 0, 1>} : (!buffer, index) -> !tile
        %share = arith.divf %again, %spread : !tile
        "mlc.store"(%share, %y, %i) {alignment = 16, guards = #none, offset = #at, operandSegmentSizes = array<i32: 1, 1, 1>} : (!tile, !buffer, index) -> ()
      }
      return
    }
  }
}
