func.func @main(%a: tensor<2x3x5xi8>, %b: tensor<2x5x4xi8>, %v: tensor<5xi8>) -> (tensor<2x3x4xi32>, tensor<i32>) {
  %zeros = arith.constant dense<0> : tensor<2x3x4xi32>
  %product = linalg.batch_matmul ins(%a, %b : tensor<2x3x5xi8>, tensor<2x5x4xi8>) outs(%zeros : tensor<2x3x4xi32>) -> tensor<2x3x4xi32>
  %seven = arith.constant dense<7> : tensor<i32>
  %dot = linalg.dot ins(%v, %v : tensor<5xi8>, tensor<5xi8>) outs(%seven : tensor<i32>) -> tensor<i32>
  return %product, %dot : tensor<2x3x4xi32>, tensor<i32>
}
