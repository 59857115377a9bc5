func.func @main(%x: tensor<1x?x?x2xf32>, %w: tensor<3x3x2x4xf32>) -> (tensor<1x?x?x4xf32>, tensor<1x2x2x2xf32>) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %height = tensor.dim %x, %c1 : tensor<1x?x?x2xf32>
  %width = tensor.dim %x, %c2 : tensor<1x?x?x2xf32>
  %rows = arith.subi %height, %c2 : index
  %columns = affine.apply affine_map<(n) -> (n - 2)>(%width)
  %zero = arith.constant 0.0 : f32
  %zeros = tensor.splat %zero[%rows, %columns] : tensor<1x?x?x4xf32>
  %conv = linalg.conv_2d_nhwc_hwcf ins(%x, %w : tensor<1x?x?x2xf32>, tensor<3x3x2x4xf32>) outs(%zeros : tensor<1x?x?x4xf32>) -> tensor<1x?x?x4xf32>
  %window = tensor.empty() : tensor<2x2xf32>
  %least = arith.constant dense<0xFF800000> : tensor<1x2x2x2xf32>
  %pool = linalg.pooling_nhwc_max {strides = dense<2> : tensor<2xi64>} ins(%x, %window : tensor<1x?x?x2xf32>, tensor<2x2xf32>) outs(%least : tensor<1x2x2x2xf32>) -> tensor<1x2x2x2xf32>
  return %conv, %pool : tensor<1x?x?x4xf32>, tensor<1x2x2x2xf32>
}
