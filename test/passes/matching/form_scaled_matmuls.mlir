// DEFINE: %{form} = mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-form-matmuls
// RUN: %{form}=target=sm_90 %s | FileCheck %s
// CHECK: "mlc.scaled_matmul"({{.*}} : (tensor<1x96x384xf8E4M3FN>, tensor<1x32x384xf8E4M3FN>, tensor<1x96x3xf32>, tensor<1x32x3xf32>)

// Not where tensor cores take no fp8, with blocks of another length, or with the scales exchanged.
// RUN: %{form}=target=sm_80 %s | FileCheck %s --check-prefix=PLAIN
// RUN: sed s/x128x/x64x/g %s | %{form}=target=sm_90 | FileCheck %s --check-prefix=PLAIN
// RUN: sed 's/96/32/g; s/#rows, #columns/#columns, #rows/' %s | %{form}=target=sm_90 \
// RUN:   | FileCheck %s --check-prefix=PLAIN
// PLAIN-NOT: matmul"
// PLAIN: "reduction", "reduction"
// PLAIN-NOT: matmul"

#left = affine_map<(i, j, s, k) -> (i, s, k)>
#right = affine_map<(i, j, s, k) -> (j, s, k)>
#rows = affine_map<(i, j, s, k) -> (i, s)>
#columns = affine_map<(i, j, s, k) -> (j, s)>
#result = affine_map<(i, j, s, k) -> (i, j)>
!x = tensor<96x3x128xf8E4M3FN>
!w = tensor<32x3x128xf8E4M3FN>

func.func @main(%x: !x, %w: !w, %a: tensor<96x3xf32>, %b: tensor<32x3xf32>) -> tensor<96x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<96x32xf32>
  %0 = linalg.generic {indexing_maps = [#left, #right, #rows, #columns, #result],
                       iterator_types = ["parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %w, %a, %b : !x, !w, tensor<96x3xf32>, tensor<32x3xf32>) outs(%zero : tensor<96x32xf32>) {
  ^bb0(%p: f8E4M3FN, %q: f8E4M3FN, %r: f32, %s: f32, %sum: f32):
    %1 = arith.extf %p : f8E4M3FN to f32
    %2 = arith.extf %q : f8E4M3FN to f32
    %3 = arith.mulf %1, %2 : f32
    %4 = arith.mulf %r, %s : f32
    %5 = arith.mulf %3, %4 : f32
    %6 = arith.addf %sum, %5 : f32
    linalg.yield %6 : f32
  } -> tensor<96x32xf32>
  return %0 : tensor<96x32xf32>
}
