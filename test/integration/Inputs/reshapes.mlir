func.func @main(%x: tensor<?x6xf32>, %y: tensor<?xf32>, %z: tensor<?xf32>) -> (tensor<?x2x3xf32>, tensor<2x2xf32>, tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x6xf32>
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>
  %sum = arith.addf %flat, %y : tensor<?xf32>
  %split = tensor.expand_shape %sum [[0, 1, 2]] output_shape [%n, 2, 3] : tensor<?xf32> into tensor<?x2x3xf32>
  %shape = arith.constant dense<2> : tensor<2xi64>
  %square = tensor.reshape %z(%shape) : (tensor<?xf32>, tensor<2xi64>) -> tensor<2x2xf32>
  %negated = arith.negf %z : tensor<?xf32>
  return %split, %square, %negated : tensor<?x2x3xf32>, tensor<2x2xf32>, tensor<?xf32>
}
