// DEFINE: %{split} = mlc-opt %s --split-input-file --mlir-print-local-scope \
// DEFINE:   --convert-elementwise-to-linalg --linalg-generalize-named-ops --mlc-bind-sizes \
// DEFINE:   --mlc-tensor-ops-to-views --mlc-split-gated-matmuls
// RUN: %{split}=target=sm_90 | FileCheck %s --implicit-check-not='"reduction"'
// RUN: %{split}=target=cpu | FileCheck %s --check-prefix=CPU

// CPU-LABEL: @gated
// CPU: "reduction"]} ins(%arg0, %arg1 :
// CHECK-LABEL: @gated
// CHECK: %[[LOW:.*]] = "mlc.view"(%arg1) {map = affine_map<(d0, d1) -> (d0, d1)>
// CHECK: "reduction"]} ins(%arg0, %[[LOW]] : tensor<8x64xf32>, tensor<64x16xf32>)
// CHECK: %[[HIGH:.*]] = "mlc.view"(%arg1) {map = affine_map<(d0, d1) -> (d0, d1 + 16)>
// CHECK: "reduction"]} ins(%arg0, %[[HIGH]] : tensor<8x64xf32>, tensor<64x16xf32>)
// CHECK: "mlc.view"(%arg2) {map = affine_map<(d0, d1) -> (d0, d1 + 16)>
func.func @gated(%x: tensor<8x64xf32>, %w: tensor<64x32xf32>, %bias: tensor<8x32xf32>) -> tensor<8x16xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8x32xf32>
  %product = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x32xf32>) outs(%zeros : tensor<8x32xf32>) -> tensor<8x32xf32>
  %y = arith.addf %product, %bias : tensor<8x32xf32>
  %value = tensor.extract_slice %y[0, 0] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %gate = tensor.extract_slice %y[0, 16] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %open = math.tanh %gate : tensor<8x16xf32>
  %result = arith.mulf %value, %open : tensor<8x16xf32>
  return %result : tensor<8x16xf32>
}

// -----

// CHECK-LABEL: @halves_that_never_meet
// CHECK: "reduction"]} ins(%arg0, %arg1 :
func.func @halves_that_never_meet(%x: tensor<8x64xf32>, %w: tensor<64x32xf32>) -> (tensor<8x16xf32>, tensor<8x16xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<8x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x32xf32>) outs(%zeros : tensor<8x32xf32>) -> tensor<8x32xf32>
  %keys = tensor.extract_slice %y[0, 0] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %values = tensor.extract_slice %y[0, 16] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  return %keys, %values : tensor<8x16xf32>, tensor<8x16xf32>
}

// -----

// CHECK-LABEL: @the_whole_is_needed_too
// CHECK: "reduction"]} ins(%arg0, %arg1 :
func.func @the_whole_is_needed_too(%x: tensor<8x64xf32>, %w: tensor<64x32xf32>) -> (tensor<8x16xf32>, tensor<8x32xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<8x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x32xf32>) outs(%zeros : tensor<8x32xf32>) -> tensor<8x32xf32>
  %value = tensor.extract_slice %y[0, 0] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %gate = tensor.extract_slice %y[0, 16] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %result = arith.mulf %value, %gate : tensor<8x16xf32>
  return %result, %y : tensor<8x16xf32>, tensor<8x32xf32>
}

// -----

// CHECK-LABEL: @slices_that_overlap
// CHECK: "reduction"]} ins(%arg0, %arg1 :
func.func @slices_that_overlap(%x: tensor<8x64xf32>, %w: tensor<64x32xf32>) -> tensor<8x16xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x64xf32>, tensor<64x32xf32>) outs(%zeros : tensor<8x32xf32>) -> tensor<8x32xf32>
  %first = tensor.extract_slice %y[0, 0] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %second = tensor.extract_slice %y[0, 8] [8, 16] [1, 1] : tensor<8x32xf32> to tensor<8x16xf32>
  %result = arith.mulf %first, %second : tensor<8x16xf32>
  return %result : tensor<8x16xf32>
}
