// RUN: mlc-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{'mlc.library' must be a string}}
func.func private @f() attributes {mlc.library = 1}

// -----

// expected-error @below {{'mlc.domain' must be a #mlc.domain of two sizes}}
func.func private @f() attributes {mlc.domain = #mlc.domain<affine_map<() -> (8)>>}

// -----

// expected-error @below {{'mlc.written' must list positions of the kernel's tensors}}
func.func private @f() attributes {mlc.domain = #mlc.domain<affine_map<() -> (8, 1)>>, mlc.written = [0]}

// -----

// expected-error @below {{each tensor needs 'mlc.buffer'}}
func.func private @f(tensor<8xf32>) attributes {mlc.domain = #mlc.domain<affine_map<() -> (8, 1)>>}

// -----

// expected-error @below {{each tensor that a library function gives needs 'mlc.buffer'}}
func.func private @f() -> tensor<8xf32> attributes {mlc.library = "aten.rand.default"}

// -----

// expected-error @below {{does not describe a tensor<4xf32>}}
func.func private @f(tensor<4xf32> {mlc.buffer = #mlc.buffer<"int8", affine_map<() -> (4)>, affine_map<() -> (1)>, 16>})

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{the function has no 'index' argument for the symbol s0}}
  %y = "mlc.materialize"(%x) {buffer = #mlc.buffer<"float32", affine_map<() -> (4)>, affine_map<()[n] -> (n)>, 16>} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

module {
  module {
    // expected-error @below {{a tile program needs a body, and a named module of its own}}
    func.func private @f() attributes {mlc.schedule = #mlc.schedule<[1, 1], [1, 1], [1, 1]>}
  }
}

// -----

func.func private @f() attributes {mlc.domain = #mlc.domain<affine_map<() -> (8, 1)>>} {
  // expected-error @below {{the element type f80 is not supported}}
  %zero = arith.constant 0.0 : f80
  return
}
