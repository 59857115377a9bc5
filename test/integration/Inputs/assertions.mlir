func.func @main(%x: tensor<?xi32>, %y: tensor<?xi32>) -> tensor<?xi32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i32
  %n = tensor.dim %x, %c0 : tensor<?xi32>
  %enough = arith.cmpi sge, %n, %c2 : index
  cf.assert %enough, "too short"
  %z = linalg.map ins(%x, %y : tensor<?xi32>, tensor<?xi32>) outs(%x : tensor<?xi32>) (%a: i32, %b: i32, %out: i32) {
    %positive = arith.cmpi sgt, %a, %zero : i32
    cf.assert %positive, "not positive"
    %quotient = arith.divsi %a, %b : i32
    linalg.yield %quotient : i32
  }
  return %z : tensor<?xi32>
}
