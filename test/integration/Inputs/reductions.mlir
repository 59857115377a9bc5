func.func @main(%x: tensor<4x?x6xf32>) -> (tensor<?xf32>, tensor<?x6x4xf32>) {
  %c1 = arith.constant 1 : index
  %n = tensor.dim %x, %c1 : tensor<4x?x6xf32>
  %one = arith.constant 1.0 : f32
  %row = tensor.empty(%n) : tensor<?xf32>
  %ones = linalg.fill ins(%one : f32) outs(%row : tensor<?xf32>) -> tensor<?xf32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<4x?x6xf32>) outs(%ones : tensor<?xf32>) dimensions = [0, 2]
  %empty = tensor.empty(%n) : tensor<?x6x4xf32>
  %moved = linalg.transpose ins(%x : tensor<4x?x6xf32>) outs(%empty : tensor<?x6x4xf32>) permutation = [1, 2, 0]
  %soft = linalg.softmax dimension(1) ins(%moved : tensor<?x6x4xf32>) outs(%empty : tensor<?x6x4xf32>) -> tensor<?x6x4xf32>
  return %sum, %soft : tensor<?xf32>, tensor<?x6x4xf32>
}
