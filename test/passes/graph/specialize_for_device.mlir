// RUN: mlc-opt %s --mlir-print-local-scope --mlc-specialize-for-device=target=sm_90 | FileCheck %s --check-prefix=GPU
// RUN: mlc-opt %s --mlir-print-local-scope --mlc-specialize-for-device=target=cpu | FileCheck %s --check-prefix=CPU
// RUN: mlc-opt %s --mlc-specialize-for-device=target=sim | FileCheck %s --check-prefix=SIM
// RUN: sed 's/(%%x, %%y)/& {either}/' %s | mlc-opt --mlc-specialize-for-device=target=sim | FileCheck %s --check-prefix=EITHER
// EITHER: return %arg1

// GPU: @main({{.*}}, 4 : i64>}, %arg1
// GPU-NEXT: return %arg1

// A CPU reads at any address, so its buffers stay as they are.
// CPU: @main({{.*}}, 1 : i64>}, %arg1
// CPU-NEXT: return %arg0

// SIM: return %arg0
#odd = #mlc.buffer<"float32", affine_map<() -> (4)>, affine_map<() -> (1)>, 1>
func.func @main(%x: tensor<4xf32> {mlc.buffer = #odd}, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "mlc.by_device"(%x, %y) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
