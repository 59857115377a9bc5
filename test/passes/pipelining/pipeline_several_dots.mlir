// RUN: mlc-opt %s --mlc-pipeline-dots | FileCheck %s --implicit-check-not=mlc.wait \
// RUN:   --implicit-check-not=mlc.finish_dots --implicit-check-not=mlc.ring

#one = affine_map<() -> (1)>
#none = affine_map<(d0, d1)[s0] -> ()>
#step = affine_map<(d0, d1)[s0] -> (s0 * 4096 + d0 * 64 + d1)>
!half = memref<16384xbf16>
!single = memref<16384xf32>
!operand = tensor<64x64xbf16>
!sum = tensor<64x64xf32>

module attributes {mlc.target = "sm_90"} {
  // Nothing comes between the dots, so they share one queue, and neither is waited for in the loop.
  // CHECK-LABEL: module @one_sum_code
  // CHECK-COUNT-2: "mlc.ring"
  // CHECK: scf.for
  // CHECK: "mlc.wait"
  // CHECK: %[[FIRST:.*]] = "mlc.staged_dot"
  // CHECK: "mlc.staged_dot"({{.*}}, %[[FIRST]])
  // CHECK: scf.yield
  // CHECK: "mlc.finish_dots"
  module @one_sum_code attributes {mlc.blocks = #one} {
    func.func @one_sum(%x: !half, %w: !half, %y: !single)
        attributes {mlc.dot_schedule = #mlc.dot_schedule<"wgmma", [64, 64, 64], 4, 1, 4, 1>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %zeros = arith.constant dense<0.0> : !sum
      %sum = scf.for %k = %c0 to %c4 step %c1 iter_args(%so_far = %zeros) -> !sum {
        %a = "mlc.load"(%x, %k) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 0, 1>} : (!half, index) -> !operand
        %b = "mlc.load"(%w, %k) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 0, 1>} : (!half, index) -> !operand
        %first = "mlc.dot"(%a, %b, %so_far) {operandSegmentSizes = array<i32: 1, 1, 1>} : (!operand, !operand, !sum) -> !sum
        %next = "mlc.dot"(%b, %a, %first) {operandSegmentSizes = array<i32: 1, 1, 1>} : (!operand, !operand, !sum) -> !sum
        scf.yield %next : !sum
      }
      "mlc.store"(%sum, %y, %c0) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 1, 1>} : (!sum, !single, index) -> ()
      return
    }
  }

  // The consumer's operand has no ring. A sum that the loop uses is waited for there.
  // CHECK-LABEL: module @consumer_code
  // CHECK: "mlc.ring"
  // CHECK: scf.for
  // CHECK: %[[LEFT:.*]] = "mlc.load"(%arg0
  // CHECK: "mlc.wait"
  // CHECK: "mlc.held_dot"(%[[LEFT]],
  // CHECK: %[[PART:.*]] = "mlc.finish_dots"
  // CHECK: arith.addf %{{.*}}, %[[PART]]
  // CHECK: scf.yield
  // CHECK: "mlc.fill_async"(%arg1
  module @consumer_code attributes {mlc.blocks = #one} {
    func.func @consumer(%x: !half, %w: !half, %y: !single)
        attributes {mlc.dot_schedule = #mlc.dot_schedule<"wgmma", [64, 64, 64], 4, 1, 4, 1>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %zeros = arith.constant dense<0.0> : !sum
      %sum = scf.for %k = %c0 to %c4 step %c1 iter_args(%so_far = %zeros) -> !sum {
        %a = "mlc.load"(%x, %k) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 0, 1>} : (!half, index) -> !operand
        %b = "mlc.load"(%w, %k) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 0, 1>} : (!half, index) -> !operand
        %part = "mlc.dot"(%a, %b, %zeros) {role = "consumer", operandSegmentSizes = array<i32: 1, 1, 1>} : (!operand, !operand, !sum) -> !sum
        %next = arith.addf %so_far, %part : !sum
        scf.yield %next : !sum
      }
      "mlc.store"(%sum, %y, %c0) {alignment = 16, guards = #none, offset = #step, operandSegmentSizes = array<i32: 1, 1, 1>} : (!sum, !single, index) -> ()
      return
    }
  }
}
