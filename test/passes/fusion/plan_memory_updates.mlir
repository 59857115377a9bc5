// Unrelated parts of a large kernel run in different blocks, so neither may write over an input.
// RUN: mlc-opt %s --mlc-plan-memory | FileCheck %s --implicit-check-not=mlc.in_place
// CHECK: call @both

// Parts that share an input run in one thread.
// RUN: sed 's/ins(%%x, %%x/ins(%%x, %%y/' %s | mlc-opt --mlc-plan-memory | FileCheck %s --check-prefix=SHARED
// SHARED: call @both{{.*}}mlc.in_place

!t = tensor<8388608xf32>
#dense = #mlc.buffer<"float32", affine_map<() -> (8388608)>, affine_map<() -> (1)>, 16>
#same = affine_map<(i) -> (i)>
#binary = {indexing_maps = [#same, #same, #same], iterator_types = ["parallel"], mlc.order = [[0]]}

func.func @main(%a: !t {mlc.buffer = #dense}, %b: !t {mlc.buffer = #dense}) -> (!t, !t) {
  %0:2 = call @both(%a, %b) : (!t, !t) -> (!t, !t)
  return %0#0, %0#1 : !t, !t
}

func.func private @both(%x: !t {mlc.buffer = #dense}, %y: !t {mlc.buffer = #dense})
    -> (!t {mlc.buffer = #dense}, !t {mlc.buffer = #dense})
    attributes {mlc.domain = #mlc.domain<affine_map<() -> (8388608, 1)>>} {
  %empty = tensor.empty() : !t
  %0 = linalg.generic #binary ins(%x, %x : !t, !t) outs(%empty : !t) {
  ^bb0(%left: f32, %right: f32, %out: f32):
    %sum = arith.addf %left, %right : f32
    linalg.yield %sum : f32
  } -> !t
  %1 = linalg.generic #binary ins(%y, %y : !t, !t) outs(%empty : !t) {
  ^bb0(%left: f32, %right: f32, %out: f32):
    %product = arith.mulf %left, %right : f32
    linalg.yield %product : f32
  } -> !t
  return %0, %1 : !t, !t
}
