// RUN: mlc-opt %s --split-input-file --convert-elementwise-to-linalg --linalg-generalize-named-ops \
// RUN:   --mlc-bind-sizes --mlc-materialize-results --mlc-fuse --mlc-choose-schedule=target=sm_90 \
// RUN:   --mlir-print-local-scope | FileCheck %s

// Taken flat, a vector could span two rows, so each element would load its row's operands.
// CHECK-LABEL: @odd
// CHECK: () -> (8192, 4097){{.*}}#mlc.schedule<{{\[[0-9, ]+\], \[[0-9, ]+\]}}, [1, 8]>
!rows = tensor<8192x4097xbf16>
func.func @odd(%x: !rows, %a: tensor<8192xbf16>, %b: tensor<8192xbf16>, %c: tensor<8192xbf16>) -> !rows {
  %means = linalg.broadcast ins(%a : tensor<8192xbf16>) outs(%x : !rows) dimensions = [1]
  %factors = linalg.broadcast ins(%b : tensor<8192xbf16>) outs(%x : !rows) dimensions = [1]
  %shifts = linalg.broadcast ins(%c : tensor<8192xbf16>) outs(%x : !rows) dimensions = [1]
  %centred = arith.subf %x, %means : !rows
  %y = math.fma %centred, %factors, %shifts : !rows
  return %y : !rows
}

// -----

// One such load hides behind the memory.
// CHECK-LABEL: @one_factor
// CHECK: () -> (33562624, 1)
func.func @one_factor(%x: tensor<8192x4097xbf16>, %factors: tensor<8192xbf16>) -> tensor<8192x4097xbf16> {
  %wide = linalg.broadcast ins(%factors : tensor<8192xbf16>) outs(%x : tensor<8192x4097xbf16>) dimensions = [1]
  %y = arith.mulf %x, %wide : tensor<8192x4097xbf16>
  return %y : tensor<8192x4097xbf16>
}

// -----

// CHECK-LABEL: @even
// CHECK: () -> (33554432, 1)
func.func @even(%x: tensor<8192x4096xbf16>, %factors: tensor<8192xbf16>) -> tensor<8192x4096xbf16> {
  %wide = linalg.broadcast ins(%factors : tensor<8192xbf16>) outs(%x : tensor<8192x4096xbf16>) dimensions = [1]
  %y = arith.mulf %x, %wide : tensor<8192x4096xbf16>
  return %y : tensor<8192x4096xbf16>
}

// -----

// CHECK-LABEL: @nothing_for_each_row
// CHECK: () -> (33562624, 1)
func.func @nothing_for_each_row(%x: tensor<8192x4097xbf16>) -> tensor<8192x4097xbf16> {
  %y = arith.negf %x : tensor<8192x4097xbf16>
  return %y : tensor<8192x4097xbf16>
}
