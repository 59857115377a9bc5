// DEFINE: %{expand} = mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-expand-filters-gradients

// It sums over the batch and the pixels. A GPU gets both operands channels-last, and padded to 8.
// RUN: %{expand}=target=sm_90 %s | FileCheck %s --implicit-check-not=mlc.filters_gradient
// CHECK: "mlc.materialize"{{.*}} (2, 9, 9, 8)>, affine_map<() -> (648, 72, 8, 1)>
// CHECK: "mlc.materialize"{{.*}} (2, 5, 5, 16)>, affine_map<() -> (400, 80, 16, 1)>
// CHECK: "parallel", "reduction", "reduction", "reduction"]{{.*}} outs({{.*}} : tensor<3x3x8x16xf32>)

// With few channels, a row of the window joins them.
// RUN: sed 's/x6x/x2x/g' %s | %{expand}=target=sm_90 | FileCheck %s --check-prefix=FEW
// FEW: outs({{.*}} : tensor<3x8x16xf32>)

// RUN: %{expand}=target=cpu %s | FileCheck %s --check-prefix=CPU --implicit-check-not=mlc.materialize
// CPU: outs({{.*}} : tensor<3x3x6x12xf32>)

// A depthwise one reads its operands where they are, and a GPU has a sum for each tap.
// RUN: sed 's/groups = 1/groups = 6/; s/12x6x/12x1x/g' %s | %{expand}=target=sm_90 | FileCheck %s --check-prefix=DEPTHWISE --implicit-check-not=mlc.materialize
// DEPTHWISE-COUNT-9: "reduction"]{{.*}} outs({{.*}} : tensor<12xf32>)
// RUN: sed 's/groups = 1/groups = 6/; s/12x6x/12x1x/g' %s | %{expand}=target=cpu | FileCheck %s --check-prefix=WHOLE
// WHOLE: outs({{.*}} : tensor<3x3x6x1x2xf32>)

// It leaves alone one that has become a library call.
// RUN: sed 's/^module/& attributes {mlc.library_calls = {}}/' %s \
// RUN:   | mlc-opt --mlc-bind-sizes --mlc-choose-library-calls=target=cpu --mlc-outline-library-calls --mlc-expand-filters-gradients \
// RUN:   | FileCheck %s --check-prefix=CALLED --implicit-check-not=reduction
// CALLED: aten.convolution_backward
module {
func.func @main(%x: tensor<2x6x9x9xf16>, %w: tensor<12x6x3x3xf16>, %g: tensor<2x12x5x5xf16>) -> tensor<12x6x3x3xf16> {
  %0 = "mlc.filters_gradient"(%x, %w, %g) {stride = [2, 2], padding = [1, 1], dilation = [1, 1], groups = 1}
    : (tensor<2x6x9x9xf16>, tensor<12x6x3x3xf16>, tensor<2x12x5x5xf16>) -> tensor<12x6x3x3xf16>
  return %0 : tensor<12x6x3x3xf16>
}
}
