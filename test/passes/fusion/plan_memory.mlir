// RUN: mlc-opt %s --split-input-file --convert-elementwise-to-linalg --linalg-generalize-named-ops \
// RUN:   --mlc-bind-sizes --mlc-materialize-results --mlc-fuse --mlc-plan-memory | FileCheck %s

!t = tensor<16x16xf32>
#dense = #mlc.buffer<"float32", affine_map<() -> (16, 16)>, affine_map<() -> (16, 1)>, 16>
func.func private @mm(!t, !t) -> (!t {mlc.buffer = #dense}) attributes {mlc.library = "aten.mm.default", mlc.borrows}

// Two that are alive together lie apart, and the third takes the place of the first.
// CHECK-LABEL: @chain
// CHECK-NEXT: call @mm{{.*}}mlc.places = [{offset = [[FIRST:[0-9]+]] : i64}]
// CHECK-NOT: offset = [[FIRST]] :
// CHECK: call @mm(%0, %arg0) {mlc.places = [{offset =
// CHECK-NOT: offset = [[FIRST]] :
// CHECK: call @mm(%1, %arg0) {mlc.places = [{offset = [[FIRST]] : i64}]
// CHECK-NEXT: call @mm(%2, %arg0) :
func.func @chain(%x: !t) -> !t {
  %a = call @mm(%x, %x) : (!t, !t) -> !t
  %b = call @mm(%a, %x) : (!t, !t) -> !t
  %c = call @mm(%b, %x) : (!t, !t) -> !t
  %result = call @mm(%c, %x) : (!t, !t) -> !t
  return %result : !t
}

// -----

!t = tensor<16x16xf32>
#dense = #mlc.buffer<"float32", affine_map<() -> (16, 16)>, affine_map<() -> (16, 1)>, 16>
func.func private @mm(!t, !t) -> (!t {mlc.buffer = #dense}) attributes {mlc.library = "aten.mm.default", mlc.borrows}

// A kernel writes over its input only if that dies, and is read where it is written.
// CHECK-LABEL: @in_place
// CHECK: call @pointwise_exp{{.*}}mlc.places = [{over = 0 : i64}]
// CHECK: call @pointwise_sin{{.*}}mlc.places = [{offset =
// CHECK: call @pointwise{{.*}}mlc.places = [{offset =
func.func @in_place(%x: !t) -> !t {
  %a = call @mm(%x, %x) : (!t, !t) -> !t
  %last_use = math.exp %a : !t
  %b = call @mm(%last_use, %x) : (!t, !t) -> !t
  %needed_later = math.sin %b : !t
  %c = call @mm(%needed_later, %b) : (!t, !t) -> !t
  %moved = linalg.transpose ins(%c : !t) outs(%x : !t) permutation = [1, 0]
  %result = call @mm(%moved, %x) : (!t, !t) -> !t
  return %result : !t
}

// -----

!t = tensor<1x4x2x2xf32>
#last = #mlc.buffer<"float32", affine_map<() -> (1, 4, 2, 2)>, affine_map<() -> (16, 1, 8, 4)>, 16>
func.func private @fills(!t) -> (!t {mlc.buffer = #last}) attributes {mlc.library = "aten.convolution.default", mlc.borrows, mlc.fills}
func.func private @allocates(!t) -> (!t {mlc.buffer = #last}) attributes {mlc.library = "aten.convolution.default", mlc.borrows}

// A library's result is in the arena only if the library can write it there.
// CHECK-LABEL: @destinations
// CHECK-NEXT: call @fills(%arg0) {mlc.places = [{offset = 0 : i64}]}
// CHECK-NEXT: call @allocates(%0) {mlc.places = [{}]}
// CHECK-NEXT: call @fills(%1) :
func.func @destinations(%x: !t) -> !t {
  %a = call @fills(%x) : (!t) -> !t
  %b = call @allocates(%a) : (!t) -> !t
  %result = call @fills(%b) : (!t) -> !t
  return %result : !t
}

// -----

!t = tensor<16xf32>
#dense = #mlc.buffer<"float32", affine_map<() -> (16)>, affine_map<() -> (1)>, 16>
func.func private @may_keep(!t) attributes {mlc.library = "custom.remember.default"}

// What outlives the run is never in the arena, even if only an alias of it leaves.
// CHECK-LABEL: @escapes
// CHECK-NOT: mlc.places
// CHECK: return
func.func @escapes(%x: !t) -> !t {
  %kept = math.exp %x : !t
  call @may_keep(%kept) : (!t) -> ()
  %sin = math.sin %x : !t
  %stored = "mlc.materialize"(%sin) {buffer = #dense} : (!t) -> !t
  %alias = "mlc.alias"(%stored) {buffer = #dense, offset = affine_map<() -> (0)>} : (!t) -> !t
  return %alias : !t
}

// -----

func.func private @reads(tensor<?xf32>) attributes {mlc.library = "aten.sum.default", mlc.borrows}

func.func private @writes(tensor<?xf32>) attributes {mlc.library = "aten.zero_.default", mlc.borrows, mlc.mutates}

// Tensors of symbolic sizes share a region, unless they are alive together.
// CHECK-LABEL: @symbolic
// CHECK-NEXT: call @pointwise{{.*}}mlc.places = [{region = 0 : i64}, {region = 1 : i64}]
// CHECK: call @pointwise{{.*}}mlc.places = [{region = 0 : i64}]
func.func @symbolic(%x: tensor<?xf32>) {
  %y = math.exp %x : tensor<?xf32>
  %z = math.cos %x : tensor<?xf32>
  call @reads(%y) : (tensor<?xf32>) -> ()
  call @writes(%z) : (tensor<?xf32>) -> ()
  %later = math.sin %x : tensor<?xf32>
  call @reads(%later) : (tensor<?xf32>) -> ()
  return
}

// -----

// A large result notes the operand that is read only where it is written, and not the other.
// CHECK-LABEL: @large_result
// CHECK: call @pointwise{{.*}}(%arg1, %arg0) {mlc.in_place = {{\[}}[0, 1]]}
func.func @large_result(%x: tensor<4096x4096xf32>, %y: tensor<4096x4096xf32>) -> tensor<4096x4096xf32> {
  %moved = linalg.transpose ins(%y : tensor<4096x4096xf32>) outs(%x : tensor<4096x4096xf32>) permutation = [1, 0]
  %sum = arith.addf %x, %moved : tensor<4096x4096xf32>
  return %sum : tensor<4096x4096xf32>
}
