// DEFINE: %{outline} = mlc-opt --mlir-print-local-scope --linalg-generalize-named-ops --mlc-bind-sizes --mlc-choose-library-calls=target=sm_80 --mlc-outline-library-calls

// Operands that are in memory are passed as they lie.
// RUN: %{outline} %s | FileCheck %s --implicit-check-not=linalg.generic --implicit-check-not=mlc.materialize
// CHECK-DAG: mlc.library = "aten.mm.default"
// CHECK-DAG: call @{{.*}}(%arg0, %arg1)

// A large matmul of odd K is padded, since cuBLAS is slow on rows that are not aligned.
// RUN: sed 's/256/4096/g; s/512/515/g' %s | %{outline} | FileCheck %s --check-prefix=PADDED
// PADDED: call @{{.*}} : (tensor<4096x520xbf16>, tensor<520x1024xbf16>)

// An aligned weight that dwarfs the result is not copied. The next kernel adds the last 3 of K.
// RUN: sed 's/512/8195/g' %s | %{outline} | FileCheck %s --check-prefix=TAIL
// TAIL: mlc.library = "aten.mm.dtype"
// TAIL: %[[WEIGHT:.*]] = "mlc.alias"(%arg1)
// TAIL: call @{{.*}}, %[[WEIGHT]]) : (tensor<256x8192xbf16>, tensor<8192x1024xbf16>) -> tensor<256x1024xf32>
// TAIL-COUNT-3: arith.mulf
// TAIL: arith.truncf

// A small one is not worth the copies.
// RUN: sed 's/512/515/g' %s | %{outline} | FileCheck %s

// It leaves alone an op that has no reason.
// RUN: mlc-opt --mlir-print-local-scope --linalg-generalize-named-ops --mlc-bind-sizes --mlc-outline-library-calls %s | FileCheck %s --check-prefix=NONE
// NONE: linalg.generic
// NONE-NOT: call @
module attributes {mlc.library_calls = {}} {
  func.func @main(%x: tensor<256x512xbf16>, %w: tensor<512x1024xbf16>) -> tensor<256x1024xbf16> {
    %zero = arith.constant dense<0.0> : tensor<256x1024xbf16>
    %0 = linalg.matmul ins(%x, %w : tensor<256x512xbf16>, tensor<512x1024xbf16>)
                       outs(%zero : tensor<256x1024xbf16>) -> tensor<256x1024xbf16>
    return %0 : tensor<256x1024xbf16>
  }
}
