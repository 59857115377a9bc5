// RUN: mlc-opt %s --split-input-file --verify-diagnostics --transform-interpreter | FileCheck %s
// RUN: not mlc-opt %s --split-input-file 2>&1 | FileCheck %s --check-prefix=ERROR --implicit-check-not=error:

// CHECK: transform.named_sequence
// CHECK: {{^}}// -----
// expected-remark @+1 {{seen}}
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    transform.debug.emit_remark_at %root, "seen" : !transform.any_op
    transform.yield
  }
}

// -----

func.func @undefined() -> i32 {
  // ERROR: split-input.mlir:[[@LINE+2]]:10: error: use of undeclared SSA value
  // expected-error @below {{undeclared SSA value}}
  return %missing : i32
}

// -----

func.func @wrong_type(%x: i32) -> f32 {
  // ERROR: split-input.mlir:[[@LINE+1]]:3: error: type of return operand 0
  return %x : i32
  // expected-error-re @above {{operand {{[0-9]+}} ('i32')}}
}

// -----

// ERROR: split-input.mlir:[[@LINE+1]]:1: error: custom op 'nonsense' is unknown
nonsense
// expected-error @-1 {{is unknown}}
