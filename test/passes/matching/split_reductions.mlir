// DEFINE: %{opt} = mlc-opt %s --split-input-file --linalg-generalize-named-ops --mlc-bind-sizes --mlir-print-local-scope
// RUN: %{opt} --mlc-split-reductions=target=sm_90 | FileCheck %s

// RUN: %{opt} --mlc-split-reductions=target=cpu | FileCheck %s --check-prefix=CPU
// CPU: @stretches
// CPU: mlc.view
// CPU-LABEL: @interleaved
// CPU: mlc.view
// CPU-LABEL: @many_rows
// CPU-NOT: mlc.view

// The initial value is counted once, by the second reduction.
// CHECK-LABEL: @stretches
// CHECK: %[[CUT:.*]] = "mlc.view"{{.*}}(d0, d1) -> (d0 * [[LENGTH:[0-9]+]] + d1)
// CHECK-NOT: padded
// CHECK-SAME: x[[LENGTH]]xf32>
// CHECK: %[[PARTS:.*]] = linalg.generic {{.*}}["parallel", "reduction"]} ins(%[[CUT]]
// CHECK: linalg.generic {{.*}}["reduction"]} ins(%[[PARTS]] {{.*}} outs(%arg1
func.func @stretches(%x: tensor<16777216xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<16777216xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

// No number of parts divides a prime, so the last part is padded with the identity.
// CHECK-LABEL: @ragged
// CHECK: "mlc.view"{{.*}}padded
// CHECK: %[[IDENTITY:.*]] = arith.constant 0xFF800000
// CHECK: arith.select %{{.*}}, %{{.*}}, %[[IDENTITY]]
// CHECK-COUNT-2: arith.maximumf
func.func @ragged(%x: tensor<16777259xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.maximumf } ins(%x : tensor<16777259xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

// Memory runs across the results, so a part is every nth element.
// CHECK-LABEL: @interleaved
// CHECK: "mlc.view"{{.*}}(d0, d1, d2) -> (d0, d1 + d2 * {{[0-9]+}})
func.func @interleaved(%x: tensor<1048576x16xf32>, %start: tensor<16xf32>) -> tensor<16xf32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<1048576x16xf32>) outs(%start : tensor<16xf32>) dimensions = [0]
  return %y : tensor<16xf32>
}

// -----

// Splitting the first changes an operand of the second, which must still be split.
// CHECK-LABEL: @chained
// CHECK-COUNT-4: "mlc.view"
// CHECK-NOT: "mlc.view"
// CHECK: return
func.func @chained(%x: tensor<16777216xf32>, %y: tensor<16777216xf32>, %start: tensor<f32>) -> tensor<f32> {
  %first = linalg.reduce { arith.addf } ins(%x : tensor<16777216xf32>) outs(%start : tensor<f32>) dimensions = [0]
  %second = linalg.reduce { arith.addf } ins(%y : tensor<16777216xf32>) outs(%first : tensor<f32>) dimensions = [0]
  return %second : tensor<f32>
}

// -----

// There are enough rows to fill the GPU.
// CHECK-LABEL: @many_rows
// CHECK-NEXT: linalg.generic
// CHECK-NOT: linalg.generic
func.func @many_rows(%x: tensor<4096x1048576xf32>, %start: tensor<4096xf32>) -> tensor<4096xf32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4096x1048576xf32>) outs(%start : tensor<4096xf32>) dimensions = [1]
  return %y : tensor<4096xf32>
}

// -----

// A second kernel would cost more than it saves.
// CHECK-LABEL: @short
// CHECK-NEXT: linalg.generic
// CHECK-NOT: linalg.generic
func.func @short(%x: tensor<1024xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<1024xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

// Subtraction cannot be regrouped.
// CHECK-LABEL: @in_order
// CHECK-NEXT: linalg.generic
// CHECK-NOT: linalg.generic
func.func @in_order(%x: tensor<16777216xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.subf } ins(%x : tensor<16777216xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

// The short inner axis is left to the second reduction, so that the first reads whole lines.
// CHECK-LABEL: @inner_axis
// CHECK: linalg.generic {{.*}}"reduction"]} {{.*}} outs({{.*}} : tensor<32x10x{{[0-9]+}}xf32>)
// CHECK: linalg.generic {{.*}}["parallel", "reduction", "reduction"]} {{.*}} outs(%arg1
func.func @inner_axis(%x: tensor<65536x32x10xf32>, %start: tensor<32xf32>) -> tensor<32xf32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<65536x32x10xf32>) outs(%start : tensor<32xf32>) dimensions = [0, 2]
  return %y : tensor<32xf32>
}
