func.func @main(%x: tensor<?x8xf32>, %v: tensor<3xf32>) -> (tensor<?x3xf32>, tensor<?xf32>, tensor<?x8xf32>, tensor<?x8xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %n = tensor.dim %x, %c0 : tensor<?x8xf32>
  %strided = tensor.extract_slice %x[0, 1] [%n, 3] [1, 3] : tensor<?x8xf32> to tensor<?x3xf32>
  %few = affine.min affine_map<(n) -> (n, 4)>(%n)
  %column = tensor.extract_slice %x[0, 7] [%few, 1] [1, 1] : tensor<?x8xf32> to tensor<?xf32>
  %updated = tensor.insert_slice %v into %x[2, 1] [1, 3] [1, 2] : tensor<3xf32> into tensor<?x8xf32>
  %nine = arith.constant 9.0 : f32
  %poked = tensor.insert %nine into %x[%c2, %c0] : tensor<?x8xf32>
  return %strided, %column, %updated, %poked : tensor<?x3xf32>, tensor<?xf32>, tensor<?x8xf32>, tensor<?x8xf32>
}
