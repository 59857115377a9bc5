// DEFINE: %{split} = mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-split-transposed-convolutions

// Four taps at a stride of two are two phases of two taps, which share one convolution.
// RUN: %{split} %s | FileCheck %s --implicit-check-not=mlc.convolution --implicit-check-not=output_padding
// CHECK: "mlc.convolution"{{.*}} stride = [1]} : (tensor<2x6x9xf32>, tensor<10x6x2xf32>) -> tensor<2x10x10xf32>

// Of three taps, one phase has two and the other one.
// RUN: sed 's/6x5x4x/6x5x3x/g; s/output_padding = .0./output_padding = [1]/' %s | %{split} | FileCheck %s --check-prefix=UNEVEN
// UNEVEN: "mlc.convolution"{{.*}} tensor<5x6x2xf32>)
// UNEVEN: "mlc.convolution"{{.*}} tensor<5x6x1xf32>)
// UNEVEN: arith.addf

// With a stride of one, the filters are only turned round.
// RUN: sed 's/stride = .2./stride = [1]/; s/18/10/g; s/(90/(50/' %s | %{split} | FileCheck %s --check-prefix=TURNED
// TURNED: "mlc.view"(%arg1) {map = affine_map<(d0, d1, d2) -> (d1, d0, -d2 + 3)>
// TURNED-NEXT: %[[RESULT:.*]] = "mlc.convolution"{{.*}} padding = [2]
// TURNED-NEXT: return %[[RESULT]]

// A strided depthwise one stays, and becomes a stencil of the two taps that reach each pixel.
// RUN: sed 's/groups = 1/groups = 5/; s/2x6x9/2x5x9/g; s/6x5x4x/5x1x4x/g' %s | %{split} | FileCheck %s --check-prefix=DEPTHWISE --implicit-check-not=mlc.view
// DEPTHWISE: "mlc.convolution"{{.*}} output_padding
// RUN: sed 's/groups = 1/groups = 5/; s/2x6x9/2x5x9/g; s/6x5x4x/5x1x4x/g' %s | %{split} --mlc-expand-convolutions=target=sm_90 \
// RUN:   | FileCheck %s --check-prefix=STENCIL --implicit-check-not=mlc.convolution --implicit-check-not=math.fma
// STENCIL: arith.mulf
// STENCIL-NEXT: math.fma

// It leaves a plain convolution alone.
// RUN: sed 's/output_padding = .0., //; s/6x5x4x/5x6x4x/g; s/18/4/g; s/(90/(20/' %s | %{split} | FileCheck %s --check-prefix=PLAIN --implicit-check-not=mlc.view
// PLAIN: "mlc.convolution"{{.*}} stride = [2]
#result = #mlc.buffer<"float32", affine_map<() -> (2, 5, 18)>, affine_map<() -> (90, 18, 1)>, 16>
func.func @main(%x: tensor<2x6x9xf32>, %w: tensor<6x5x4xf32>) -> tensor<2x5x18xf32> {
  %0 = "mlc.convolution"(%x, %w) {output_padding = [0], stride = [2], padding = [1], dilation = [1], groups = 1,
    buffer = #result, operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<2x6x9xf32>, tensor<6x5x4xf32>) -> tensor<2x5x18xf32>
  return %0 : tensor<2x5x18xf32>
}
