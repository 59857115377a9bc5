// DEFINE: %{form} = mlc-opt --mlir-print-local-scope --linalg-generalize-named-ops --mlc-bind-sizes --mlc-form-matmuls

// Each operand of a large matmul of f32 is stored as three parts.
// RUN: %{form}=target=sm_90 %s | FileCheck %s
// CHECK-COUNT-3: "mlc.materialize"{{.*}}"bfloat16"
// CHECK: %[[X:.*]] = "mlc.joined"
// CHECK-COUNT-3: "mlc.materialize"{{.*}}"bfloat16"
// CHECK: %[[W:.*]] = "mlc.joined"
// CHECK: "mlc.matmul"(%[[X]], %[[W]])

// Not with few rows, which use each weight too seldom, nor without wgmma.
// RUN: sed 's/1024/64/g' %s | %{form}=target=sm_90 | FileCheck %s --check-prefix=WHOLE
// RUN: %{form}=target=sm_80 %s | FileCheck %s --check-prefix=WHOLE
// WHOLE-NOT: bf16
// WHOLE: "mlc.matmul"
func.func @main(%x: tensor<1024x512xf32>, %w: tensor<512x4096xf32>) -> tensor<1024x4096xf32> {
  %zero = arith.constant dense<0.0> : tensor<1024x4096xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<1024x512xf32>, tensor<512x4096xf32>)
                     outs(%zero : tensor<1024x4096xf32>) -> tensor<1024x4096xf32>
  return %0 : tensor<1024x4096xf32>
}
