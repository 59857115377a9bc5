func.func @main(%x: tensor<3xf16>) -> (tensor<3xf16>, tensor<2x2xi64>, tensor<3xi1>, tensor<2xf64>, tensor<2x3xi32>, tensor<3xf16>) {
  %halves = arith.constant dense<[0.5, -2.0, 3.0]> : tensor<3xf16>
  %scaled = arith.mulf %x, %halves : tensor<3xf16>
  %integers = arith.constant dense<[[1, -2], [3, 1099511627776]]> : tensor<2x2xi64>
  %flags = arith.constant dense<[true, false, true]> : tensor<3xi1>
  %splat = arith.constant dense<0.1> : tensor<2xf64>
  %sums = tensor.generate {
  ^bb0(%i: index, %j: index):
    %sum = arith.addi %i, %j : index
    %value = arith.index_cast %sum : index to i32
    tensor.yield %value : i32
  } : tensor<2x3xi32>
  return %scaled, %integers, %flags, %splat, %sums, %x : tensor<3xf16>, tensor<2x2xi64>, tensor<3xi1>, tensor<2xf64>, tensor<2x3xi32>, tensor<3xf16>
}
