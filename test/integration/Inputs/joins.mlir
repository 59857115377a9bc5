func.func @main(%x: tensor<?x3xi32>, %y: tensor<?x?xi32>) -> (tensor<?x?xi32>, tensor<?x5xi32>) {
  %joined = tensor.concat dim(1) %x, %y, %x : (tensor<?x3xi32>, tensor<?x?xi32>, tensor<?x3xi32>) -> tensor<?x?xi32>
  %padded = tensor.pad %x low[1, 0] high[2, 2] {
  ^bb0(%row: index, %column: index):
    %value = arith.index_cast %row : index to i32
    tensor.yield %value : i32
  } : tensor<?x3xi32> to tensor<?x5xi32>
  return %joined, %padded : tensor<?x?xi32>, tensor<?x5xi32>
}
