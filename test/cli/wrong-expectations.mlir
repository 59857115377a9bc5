// RUN: not mlc-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

// CHECK: :[[@LINE+1]]:4: error: expected error "never" was not produced
// expected-error @below {{never}}
func.func private @valid()

// -----

// CHECK: :[[@LINE+3]]:1: error: unexpected error: custom op 'wrong_line' is unknown
// CHECK: :[[@LINE+1]]:4: error: expected error "unknown" was not produced
// expected-error @+2 {{unknown}}
wrong_line

// -----

// CHECK: :[[@LINE+1]]:1: error: unexpected error: custom op 'wrong_text' is unknown
wrong_text // expected-error {{something else}}
