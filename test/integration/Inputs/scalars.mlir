func.func @main(%alpha: f32, %x: tensor<?xf32>) -> (tensor<?xf32>, f32, tensor<2xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %three = arith.constant 3 : i32
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %end = arith.subi %n, %c1 : index
  %last = tensor.extract %x[%end] : tensor<?xf32>
  %cube = math.fpowi %last, %three : f32, i32
  %scale = arith.mulf %alpha, %cube : f32
  %scales = linalg.fill ins(%scale : f32) outs(%x : tensor<?xf32>) -> tensor<?xf32>
  %scaled = linalg.mul ins(%x, %scales : tensor<?xf32>, tensor<?xf32>) outs(%x : tensor<?xf32>) -> tensor<?xf32>
  %pair = tensor.from_elements %alpha, %last : tensor<2xf32>
  return %scaled, %scale, %pair : tensor<?xf32>, f32, tensor<2xf32>
}
