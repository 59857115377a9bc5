// DEFINE: %{opt} = mlc-opt %s --split-input-file --convert-elementwise-to-linalg \
// DEFINE:   --linalg-generalize-named-ops --mlc-bind-sizes --mlc-tensor-ops-to-views \
// DEFINE:   --mlc-form-band-sums=target=sm_90
// RUN: %{opt} | FileCheck %s --implicit-check-not=mlc.band_sums
// RUN: %{opt} --mlc-materialize-results --mlc-fuse --mlc-choose-schedule=target=sm_90 \
// RUN:   --mlc-tile | FileCheck %s --check-prefix=TILED --implicit-check-not=mlc.store_sums

!x = tensor<1x8192x64xbf16>
!w = tensor<1x256x64xbf16>
!y = tensor<1x8192x256xf32>

// The initial value is counted once, by the sum of the bands.
// CHECK-LABEL: @columns
// CHECK: "mlc.band_sums"({{.*}}) : (tensor<8192x256xf32>) -> tensor<128x256xf32>
// CHECK: linalg.generic {{.*}}"reduction"]} ins({{.*}} : tensor<1x256x128xf32>) outs(%arg2
// TILED-LABEL: @columns
// TILED: "mlc.dot"
// TILED: math.absf
// TILED-COUNT-2: "mlc.store_sums"
func.func @columns(%x: !x, %w: !w, %start: tensor<1x256xf32>) -> tensor<1x256xf32> {
  %y = "mlc.matmul"(%x, %w) : (!x, !w) -> !y
  %z = math.absf %y : !y
  %sum = linalg.reduce { arith.addf } ins(%z : !y) outs(%start : tensor<1x256xf32>) dimensions = [1]
  return %sum : tensor<1x256xf32>
}

// -----

!x = tensor<1x8192x64xbf16>
!w = tensor<1x256x64xbf16>
!y = tensor<1x8192x256xf32>

// CHECK-LABEL: @rows_and_maxima
// TILED-LABEL: @rows_and_maxima
func.func @rows_and_maxima(%x: !x, %w: !w, %a: tensor<1x8192xf32>, %b: tensor<1x256xf32>) -> (tensor<1x8192xf32>, tensor<1x256xf32>) {
  %y = "mlc.matmul"(%x, %w) : (!x, !w) -> !y
  %sum = linalg.reduce { arith.addf } ins(%y : !y) outs(%a : tensor<1x8192xf32>) dimensions = [2]
  %top = linalg.reduce { arith.maximumf } ins(%y : !y) outs(%b : tensor<1x256xf32>) dimensions = [1]
  return %sum, %top : tensor<1x8192xf32>, tensor<1x256xf32>
}

// -----

!x = tensor<1x8200x64xbf16>
!w = tensor<1x256x64xbf16>
!y = tensor<1x8200x256xf32>

// CHECK-LABEL: @a_ragged_band
func.func @a_ragged_band(%x: !x, %w: !w, %start: tensor<1x256xf32>) -> tensor<1x256xf32> {
  %y = "mlc.matmul"(%x, %w) : (!x, !w) -> !y
  %sum = linalg.reduce { arith.addf } ins(%y : !y) outs(%start : tensor<1x256xf32>) dimensions = [1]
  return %sum : tensor<1x256xf32>
}

// -----

!x = tensor<1x1024x64xbf16>
!w = tensor<1x256x64xbf16>
!y = tensor<1x1024x256xf32>

// CHECK-LABEL: @small
func.func @small(%x: !x, %w: !w, %start: tensor<1x256xf32>) -> tensor<1x256xf32> {
  %y = "mlc.matmul"(%x, %w) : (!x, !w) -> !y
  %sum = linalg.reduce { arith.addf } ins(%y : !y) outs(%start : tensor<1x256xf32>) dimensions = [1]
  return %sum : tensor<1x256xf32>
}
