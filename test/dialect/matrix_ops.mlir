// RUN: mlc-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: memref<4xi64>, %b: index) {
  // expected-error @below {{expects a flat buffer in shared memory}}
  "mlc.barrier_wait"(%a, %b, %b) : (memref<4xi64>, index, index) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16, 3>, %b: index) {
  // expected-error @below {{expects barriers of i64}}
  "mlc.barrier_arrive_after_copies"(%a, %b) : (memref<64xf16, 3>, index) -> ()
  return
}

// -----

func.func @f(%a: memref<4xi64, 3>, %b: index) {
  // expected-error @below {{expects from 1 to 2^20 - 1 arrivals}}
  "mlc.barrier_init"(%a, %b) {arrivals = 0} : (memref<4xi64, 3>, index) -> ()
  return
}

// -----

func.func @f(%a: memref<4xi64, 3>, %b: index) {
  // expected-error @below {{expects from 0 to 2^20 - 1 bytes}}
  "mlc.barrier_arrive"(%a, %b) {bytes = 1048576, operandSegmentSizes = array<i32: 1, 1, 0>} : (memref<4xi64, 3>, index) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf32>, %b: index, %c: memref<64xf16, 3>, %d: i1) {
  // expected-error @below {{expects one element type, not f32 and f16}}
  "mlc.copy_async"(%a, %b, %c, %b, %d) : (memref<64xf32>, index, memref<64xf16, 3>, index, i1) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>, %b: index, %c: memref<64xf16, 3>, %d: i32) {
  // expected-error @below {{expects 'valid' to be an i1}}
  "mlc.copy_async"(%a, %b, %c, %b, %d) : (memref<64xf16>, index, memref<64xf16, 3>, index, i32) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>, %b: memref<64xf16, 3>, %c: index, %d: memref<4xi64, 3>) {
  // expected-error @below {{expects an origin of 1 coordinates}}
  "mlc.copy_box"(%a, %b, %c, %d, %c) {tensor = #mlc.tensor_map<0, [64], [1], [64]>, multicast = 0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0>} : (memref<64xf16>, memref<64xf16, 3>, index, memref<4xi64, 3>, index) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>, %b: memref<64xf16, 3>, %c: index, %d: memref<4xi64, 3>) {
  // expected-error @below {{expects 'multicast' to be a mask of 16 bits}}
  "mlc.copy_box"(%a, %b, %c, %d, %c, %c) {tensor = #mlc.tensor_map<0, [64], [1], [64]>, multicast = 65536, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1>} : (memref<64xf16>, memref<64xf16, 3>, index, memref<4xi64, 3>, index, index) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>, %b: index) {
  // expected-error @below {{expects no origin, or one of 1 coordinates}}
  "mlc.prefetch_box"(%a, %b, %b) {tensor = #mlc.tensor_map<0, [64], [1], [64]>, operandSegmentSizes = array<i32: 1, 2>} : (memref<64xf16>, index, index) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{expects a tensor of 1 to 5 axes}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [64, 1], [1], [64, 1]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{expects sizes from 1 to 2^32}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [0], [1], [64]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{a box with sides from 1 to 256}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [64, 1], [1, 64], [64, 264]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{expects a box that is 32, 64 or 128 bytes wide, not 16}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [64], [1], [8]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{expects a first stride of 1}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [32], [2], [16]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{in units of 16 bytes}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<0, [16, 2], [1, 20], [16, 2]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16>) {
  // expected-error @below {{in units of 16 bytes}}
  "mlc.prefetch_box"(%a) {tensor = #mlc.tensor_map<4, [16], [1], [16]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
  return
}

// -----

func.func @f(%a: memref<64xf16, 3>, %b: index) {
  // expected-error @below {{expects a result of 16 bytes}}
  %0 = "mlc.load_matrices"(%a, %b) : (memref<64xf16, 3>, index) -> vector<4xf16>
  return
}

// -----

func.func @f(%a: memref<64xf32, 3>, %b: index) {
  // expected-error @below {{can transpose only elements of two bytes}}
  %0 = "mlc.load_matrices"(%a, %b) {transposed} : (memref<64xf32, 3>, index) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: vector<8xf16>, %b: vector<4xf32>) {
  // expected-error @below {{expects 16 and 8 bytes of f16, bf16 or f32}}
  %0 = "mlc.warp_mma"(%a, %a, %b) : (vector<8xf16>, vector<8xf16>, vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: vector<8xf16>, %b: vector<4xf16>) {
  // expected-error @below {{expects to accumulate in vector<4xf32>}}
  %0 = "mlc.warp_mma"(%a, %b, %b) : (vector<8xf16>, vector<4xf16>, vector<4xf16>) -> vector<4xf16>
  return
}

// -----

func.func @f(%a: memref<64xf16, 3>, %b: index, %c: vector<4xf32>) {
  // expected-error @below {{expects a swizzle of 32, 64 or 128, not 16}}
  %0 = "mlc.warpgroup_mma"(%a, %b, %a, %b, %c) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<16, 16, 1024, true>} : (memref<64xf16, 3>, index, memref<64xf16, 3>, index, vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: memref<64xf16, 3>, %b: index, %c: vector<4xf32>) {
  // expected-error @below {{expects a matrix's offsets to be multiples of 16}}
  %0 = "mlc.warpgroup_mma"(%a, %b, %a, %b, %c) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<128, 8, 1024, true>} : (memref<64xf16, 3>, index, memref<64xf16, 3>, index, vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: memref<64xf32, 3>, %b: index, %c: vector<4xf32>) {
  // expected-error @below {{expects matrices of f16 or bf16}}
  %0 = "mlc.warpgroup_mma"(%a, %b, %a, %b, %c) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<128, 16, 1024, true>} : (memref<64xf32, 3>, index, memref<64xf32, 3>, index, vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: memref<64xf16, 3>, %b: index, %c: vector<132xf32>) {
  // expected-error @below {{expects to accumulate in a multiple of 4 f32, up to 128}}
  %0 = "mlc.warpgroup_mma"(%a, %b, %a, %b, %c) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<128, 16, 1024, true>} : (memref<64xf16, 3>, index, memref<64xf16, 3>, index, vector<132xf32>) -> vector<132xf32>
  return
}

// -----

func.func @f(%a: vector<4xf32>) {
  // expected-error @below {{expects its result to have its operand's type}}
  %0 = "mlc.warpgroup_wait"(%a) : (vector<4xf32>) -> vector<8xf32>
  return
}

// -----

func.func @f(%a: vector<4xf16>) {
  // expected-error @below {{expects a flat vector of f32}}
  %0 = "mlc.warpgroup_wait"(%a) : (vector<4xf16>) -> vector<4xf16>
  return
}

// -----

func.func @f(%a: vector<4xf32>) {
  // expected-error @below {{expects 'pending' to be an integer from 0 to 7}}
  %0 = "mlc.warpgroup_wait"(%a) {pending = -1} : (vector<4xf32>) -> vector<4xf32>
  return
}

// -----

func.func @f(%a: vector<4xf16>, %b: memref<64xf16, 3>, %i: index, %c: vector<4xf32>) {
  // expected-error @below {{expects a left operand of 8 elements}}
  %0 = "mlc.warpgroup_mma_held"(%a, %b, %i, %c) {rhs_matrix = #mlc.matrix<128, 16, 1024, true>} : (vector<4xf16>, memref<64xf16, 3>, index, vector<4xf32>) -> vector<4xf32>
  return
}
