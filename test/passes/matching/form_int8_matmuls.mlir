// DEFINE: %{form} = mlc-opt %s --split-input-file --mlir-print-local-scope \
// DEFINE:   --linalg-generalize-named-ops --mlc-bind-sizes --mlc-tensor-ops-to-views --mlc-form-matmuls
// RUN: %{form}=target=sm_90 | FileCheck %s --implicit-check-not=mlc.matmul
// RUN: %{form}=target=sm_80 | FileCheck %s --check-prefix=OLD --implicit-check-not=mlc.matmul
// OLD: "reduction"

// K is padded to whole vectors, and the initial value is added as an integer.
// CHECK-LABEL: @signed
// CHECK: "mlc.matmul"({{.*}} : (tensor<1x96x48xi8>, tensor<1x32x48xi8>) -> tensor<1x96x32xi32>
// CHECK: arith.addi
func.func @signed(%a: tensor<96x40xi8>, %b: tensor<40x32xi8>, %c: tensor<96x32xi32>) -> tensor<96x32xi32> {
  %0 = linalg.matmul ins(%a, %b : tensor<96x40xi8>, tensor<40x32xi8>) outs(%c : tensor<96x32xi32>) -> tensor<96x32xi32>
  return %0 : tensor<96x32xi32>
}

// -----

// Unsigned factors, and sums that are narrower, stay reductions.
// CHECK-LABEL: @others
func.func @others(%a: tensor<32x32xi8>, %c: tensor<32x32xi32>, %short: tensor<32x32xi16>)
    -> (tensor<32x32xi32>, tensor<32x32xi16>, tensor<32x32xi8>) {
  %0 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %a : tensor<32x32xi8>, tensor<32x32xi8>) outs(%c : tensor<32x32xi32>) -> tensor<32x32xi32>
  %1 = linalg.matmul ins(%a, %a : tensor<32x32xi8>, tensor<32x32xi8>) outs(%short : tensor<32x32xi16>) -> tensor<32x32xi16>
  %2 = linalg.matmul ins(%a, %a : tensor<32x32xi8>, tensor<32x32xi8>) outs(%a : tensor<32x32xi8>) -> tensor<32x32xi8>
  return %0, %1, %2 : tensor<32x32xi32>, tensor<32x32xi16>, tensor<32x32xi8>
}
