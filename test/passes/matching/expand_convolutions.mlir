// DEFINE: %{expand} = mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-expand-convolutions

// An implicit GEMM: K is the taps and the channels, which a GPU gets padded to 8.
// RUN: %{expand}=target=sm_90 %s | FileCheck %s --implicit-check-not=mlc.convolution
// CHECK: "reduction", "reduction", "reduction"]{{.*}} tensor<2x11x11x8xf16>, tensor<12x3x3x8xf16>

// RUN: %{expand}=target=cpu %s | FileCheck %s --check-prefix=CPU
// CPU: "reduction"]{{.*}} tensor<2x11x11x6xf16>, tensor<12x3x3x6xf16>

// A depthwise one has no sum over channels.
// RUN: sed 's/groups = 1/groups = 6/; s/12x6x/12x1x/g' %s | %{expand} | FileCheck %s --check-prefix=DEPTHWISE
// DEPTHWISE-NOT: reduction
// DEPTHWISE: arith.mulf
// DEPTHWISE-COUNT-8: math.fma

// A large window is summed in bands, and a huge one by a reduction.
// DEFINE: %{depthwise} = sed 's/groups = 1/groups = 6/; s/12x6x/12x1x/g' %s
// RUN: %{depthwise} | sed 's/3x3xf16/13x13xf16/g; s/padding = .1, 1./padding = [6, 6]/' | %{expand} | FileCheck %s --check-prefix=BANDS
// BANDS: arith.mulf
// BANDS-COUNT-84: math.fma
// BANDS-NEXT: linalg.yield
// BANDS-COUNT-84: math.fma
// BANDS-NEXT: linalg.yield
// RUN: %{depthwise} | sed 's/3x3xf16/33x33xf16/g; s/padding = .1, 1./padding = [16, 16]/' | %{expand} | FileCheck %s --check-prefix=HUGE
// HUGE: "reduction", "reduction"]

// It leaves alone one that has become a library call.
// RUN: sed 's/^module/& attributes {mlc.library_calls = {}}/' %s \
// RUN:   | mlc-opt --mlc-bind-sizes --mlc-choose-library-calls=target=cpu --mlc-outline-library-calls --mlc-expand-convolutions \
// RUN:   | FileCheck %s --check-prefix=CALLED --implicit-check-not=linalg.generic
// CALLED: aten.convolution
#result = #mlc.buffer<"float16", affine_map<() -> (2, 12, 9, 9)>, affine_map<() -> (972, 81, 9, 1)>, 16>
module {
func.func @main(%x: tensor<2x6x9x9xf16>, %w: tensor<12x6x3x3xf16>) -> tensor<2x12x9x9xf16> {
  %0 = "mlc.convolution"(%x, %w) {stride = [1, 1], padding = [1, 1], dilation = [1, 1], groups = 1,
    buffer = #result, operandSegmentSizes = array<i32: 1, 1, 0>}
    : (tensor<2x6x9x9xf16>, tensor<12x6x3x3xf16>) -> tensor<2x12x9x9xf16>
  return %0 : tensor<2x12x9x9xf16>
}
}
