// Passes come from flags, from --pass-pipeline, or from both.
// RUN: mlc-opt %s --inline --symbol-dce --canonicalize="max-iterations=3 top-down=true" | FileCheck %s
// RUN: mlc-opt -inline --pass-pipeline='builtin.module(symbol-dce, func.func(canonicalize{max-iterations=3},cse))' < %s | FileCheck %s
// CHECK-NOT: @double
// CHECK: arith.constant 6
// CHECK-NOT: @double

// RUN: mlc-opt %s --convert-func-to-llvm --inline --mlir-print-ir-after-all --mlir-timing -o /dev/null 2>&1 | FileCheck %s --check-prefix=DUMP
// DUMP: IR Dump After convert-func-to-llvm
// DUMP: llvm.call @double
// DUMP: IR Dump After inline
// DUMP-NOT: llvm.call
// DUMP: Execution time report
// DUMP: %) convert-func-to-llvm
// DUMP: %) inline

// RUN: mlc-opt %s --mlir-print-op-generic --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=GENERIC
// GENERIC: ^bb0(%arg0: i32 loc("{{.*}}passes.mlir":[[@LINE+2]]:27))
// GENERIC: "arith.addi"{{.*}} loc("{{.*}}passes.mlir":[[@LINE+2]]:10)
func.func private @double(%x: i32) -> i32 {
  %sum = arith.addi %x, %x : i32
  return %sum : i32
}

func.func @main() -> i32 {
  %three = arith.constant 3 : i32
  %six = call @double(%three) : (i32) -> i32
  return %six : i32
}
