// RUN: mlc-opt %s --convert-torch-to-linalg | mlc-opt --canonicalize | FileCheck %s

// CHECK: torch_c.to_builtin_tensor
// CHECK: math.tanh
func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %y = torch.aten.tanh %x : !torch.vtensor<[4],f32> -> !torch.vtensor<[4],f32>
  return %y : !torch.vtensor<[4],f32>
}
