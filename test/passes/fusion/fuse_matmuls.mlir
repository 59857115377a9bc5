// What shares the kernel of a matmul, what must not, and the reason that is recorded.
// RUN: sed 's/!wide/tensor<1x64x64xf32>/g; s/!few/tensor<1x16x64xf32>/g' %s \
// RUN:   | mlc-opt --split-input-file --convert-elementwise-to-linalg \
// RUN:   --linalg-generalize-named-ops --mlc-bind-sizes --mlc-tensor-ops-to-views \
// RUN:   --mlc-materialize-results --mlc-fuse | FileCheck %s

// CHECK-LABEL: @epilogue
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK: "mlc.matmul"
// CHECK: arith.addf
// CHECK: math.tanh
func.func @epilogue(%x: !wide, %w: !wide, %residual: !wide) -> !wide {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %sum = arith.addf %matmul, %residual : !wide
  %y = math.tanh %sum : !wide
  return %y : !wide
}

// -----

// CHECK-LABEL: @transposed_store
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
func.func @transposed_store(%x: !wide, %w: !wide) -> !wide {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %y = linalg.transpose ins(%matmul : !wide) outs(%x : !wide) permutation = [0, 2, 1]
  return %y : !wide
}

// -----

// CHECK-LABEL: @gate_and_up
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK-COUNT-2: "mlc.matmul"
// CHECK: arith.mulf
func.func @gate_and_up(%x: !wide, %gate: !wide, %up: !wide) -> !wide {
  %0 = "mlc.matmul"(%x, %gate) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%x, %up) : (!wide, !wide) -> !wide
  %y = arith.mulf %0, %1 : !wide
  return %y : !wide
}

// -----

// Three matmuls of one input share a kernel, and a fourth does not.
// CHECK-LABEL: @four_siblings
// CHECK-NEXT: :3 = call @matmul
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
func.func @four_siblings(%x: !wide, %a: !wide, %b: !wide, %c: !wide, %d: !wide) -> (!wide, !wide, !wide, !wide) {
  %0 = "mlc.matmul"(%x, %a) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%x, %b) : (!wide, !wide) -> !wide
  %2 = "mlc.matmul"(%x, %c) : (!wide, !wide) -> !wide
  %3 = "mlc.matmul"(%x, %d) : (!wide, !wide) -> !wide
  return %0, %1, %2, %3 : !wide, !wide, !wide, !wide
}

// -----

// CHECK-LABEL: @other_inputs
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @matmul{{.*}}"{{[a-z0-9_]+}}: a kernel has up to 3 matmuls, of one size and one input"
func.func @other_inputs(%x: !wide, %y: !wide, %w: !wide) -> !wide {
  %0 = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%y, %w) : (!wide, !wide) -> !wide
  %sum = arith.addf %0, %1 : !wide
  return %sum : !wide
}

// -----

// CHECK-LABEL: @other_precisions
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @matmul
func.func @other_precisions(%x: !wide, %a: !wide, %b: !wide) -> (!wide, !wide) {
  %0 = "mlc.matmul"(%x, %a) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%x, %b) {tf32} : (!wide, !wide) -> !wide
  return %0, %1 : !wide, !wide
}

// -----

// CHECK-LABEL: @chain
// CHECK-NEXT: %[[FIRST:.*]] = call @matmul
// CHECK-NEXT: call @matmul{{.*}}%[[FIRST]]{{.*}}"{{[a-z0-9_]+}}: a matmul reads each element of an operand in many blocks"
func.func @chain(%x: !wide, %w: !wide) -> !wide {
  %0 = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%0, %w) : (!wide, !wide) -> !wide
  return %1 : !wide
}

// -----

// The epilogue stays with the matmul up to its narrowest value, so that no f32 is stored.
// CHECK-LABEL: @then_a_reduction
// CHECK-NEXT: call @matmul{{.*}} -> tensor<1x64x64xf16>
// CHECK-NEXT: call @reduce{{.*}}"matmul_{{[a-z0-9_]+}}: this reduction cannot follow such a matmul in its kernel"
func.func @then_a_reduction(%x: !wide, %w: !wide, %start: tensor<1x64xf16>) -> tensor<1x64xf16> {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %half = arith.truncf %matmul : !wide to tensor<1x64x64xf16>
  %sums = linalg.reduce { arith.addf } ins(%half : tensor<1x64x64xf16>) outs(%start : tensor<1x64xf16>) dimensions = [2]
  return %sums : tensor<1x64xf16>
}

// -----

// CHECK-LABEL: @then_a_slice
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @pointwise{{.*}}"{{[a-z0-9_]+}}: they have different numbers of elements"
func.func @then_a_slice(%x: !wide, %w: !wide) -> !few {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %part = tensor.extract_slice %matmul[0, 8, 0] [1, 16, 64] [1, 1, 1] : !wide to !few
  return %part : !few
}

// -----

// CHECK-LABEL: @plus_its_transpose
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @pointwise{{.*}}"{{[a-z0-9_]+}}: one reads elements of the other that another block computes"
func.func @plus_its_transpose(%x: !wide, %w: !wide) -> !wide {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %mirrored = linalg.transpose ins(%matmul : !wide) outs(%x : !wide) permutation = [0, 2, 1]
  %y = arith.addf %matmul, %mirrored : !wide
  return %y : !wide
}

// -----

// CHECK-LABEL: @plus_a_transposed_sibling
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @pointwise{{.*}}"{{[a-z0-9_]+}}: a matmul would lie across the kernel's rows"
func.func @plus_a_transposed_sibling(%x: !wide, %a: !wide, %b: !wide) -> !wide {
  %0 = "mlc.matmul"(%x, %a) : (!wide, !wide) -> !wide
  %1 = "mlc.matmul"(%x, %b) : (!wide, !wide) -> !wide
  %mirrored = linalg.transpose ins(%1 : !wide) outs(%x : !wide) permutation = [0, 2, 1]
  %y = arith.addf %0, %mirrored : !wide
  return %y : !wide
}

// -----

// With few rows, each block centres them itself.
// CHECK-LABEL: @norm_of_few_rows
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
// CHECK: "reduction"
// CHECK: "mlc.matmul"
func.func @norm_of_few_rows(%x: !few, %w: !wide, %start: tensor<1x16xf32>) -> !few {
  %sums = linalg.reduce { arith.addf } ins(%x : !few) outs(%start : tensor<1x16xf32>) dimensions = [2]
  %spread = linalg.broadcast ins(%sums : tensor<1x16xf32>) outs(%x : !few) dimensions = [2]
  %centred = arith.subf %x, %spread : !few
  %stored = "mlc.materialize"(%centred) {buffer = #mlc.buffer<"float32", affine_map<() -> (1, 16, 64)>, affine_map<() -> (1024, 64, 1)>, 16>} : (!few) -> !few
  %y = "mlc.matmul"(%stored, %w) : (!few, !wide) -> !few
  return %y : !few
}

// -----

// CHECK-LABEL: @norm_that_is_returned
// CHECK-NEXT: call @reduce
// CHECK-NEXT: call @matmul
func.func @norm_that_is_returned(%x: !few, %w: !wide, %start: tensor<1x16xf32>) -> (!few, !few) {
  %sums = linalg.reduce { arith.addf } ins(%x : !few) outs(%start : tensor<1x16xf32>) dimensions = [2]
  %spread = linalg.broadcast ins(%sums : tensor<1x16xf32>) outs(%x : !few) dimensions = [2]
  %centred = arith.subf %x, %spread : !few
  %stored = "mlc.materialize"(%centred) {buffer = #mlc.buffer<"float32", affine_map<() -> (1, 16, 64)>, affine_map<() -> (1024, 64, 1)>, 16>} : (!few) -> !few
  %y = "mlc.matmul"(%stored, %w) : (!few, !wide) -> !few
  return %y, %stored : !few, !few
}

// -----

// CHECK-LABEL: @norm_of_many_rows
// CHECK-NEXT: call @reduce
// CHECK-NEXT: call @matmul
func.func @norm_of_many_rows(%x: !wide, %w: !wide, %start: tensor<1x64xf32>) -> !wide {
  %sums = linalg.reduce { arith.addf } ins(%x : !wide) outs(%start : tensor<1x64xf32>) dimensions = [2]
  %spread = linalg.broadcast ins(%sums : tensor<1x64xf32>) outs(%x : !wide) dimensions = [2]
  %centred = arith.subf %x, %spread : !wide
  %stored = "mlc.materialize"(%centred) {buffer = #mlc.buffer<"float32", affine_map<() -> (1, 64, 64)>, affine_map<() -> (4096, 64, 1)>, 16>} : (!wide) -> !wide
  %y = "mlc.matmul"(%stored, %w) : (!wide, !wide) -> !wide
  return %y : !wide
}

// -----

// CHECK-LABEL: @four_taps
// CHECK-NEXT: call @matmul
// CHECK-NEXT: return
func.func @four_taps(%x: !wide, %w: !wide, %y: tensor<1x68x64xf32>) -> !wide {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %y0 = tensor.extract_slice %y[0, 0, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y1 = tensor.extract_slice %y[0, 1, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y2 = tensor.extract_slice %y[0, 2, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y3 = tensor.extract_slice %y[0, 3, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %0 = arith.addf %matmul, %y0 : !wide
  %1 = arith.addf %0, %y1 : !wide
  %2 = arith.addf %1, %y2 : !wide
  %3 = arith.addf %2, %y3 : !wide
  return %3 : !wide
}

// -----

// CHECK-LABEL: @five_taps
// CHECK-NEXT: call @matmul
// CHECK-NEXT: call @pointwise{{.*}}"{{[a-z0-9_]+}}: an epilogue would load each tap of a window again for every result"
func.func @five_taps(%x: !wide, %w: !wide, %y: tensor<1x68x64xf32>) -> !wide {
  %matmul = "mlc.matmul"(%x, %w) : (!wide, !wide) -> !wide
  %y0 = tensor.extract_slice %y[0, 0, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y1 = tensor.extract_slice %y[0, 1, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y2 = tensor.extract_slice %y[0, 2, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y3 = tensor.extract_slice %y[0, 3, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %y4 = tensor.extract_slice %y[0, 4, 0] [1, 64, 64] [1, 1, 1] : tensor<1x68x64xf32> to !wide
  %0 = arith.addf %matmul, %y0 : !wide
  %1 = arith.addf %0, %y1 : !wide
  %2 = arith.addf %1, %y2 : !wide
  %3 = arith.addf %2, %y3 : !wide
  %4 = arith.addf %3, %y4 : !wide
  return %4 : !wide
}

// -----

// Without a matmul, sums of bands are a plain reduction.
// CHECK-LABEL: @stray_sums
// CHECK-NEXT: call @reduce
// CHECK-NOT: mlc.band_sums
// CHECK: "reduction"
func.func @stray_sums(%x: tensor<128x32xf32>) -> tensor<2x32xf32> {
  %sums = "mlc.band_sums"(%x) : (tensor<128x32xf32>) -> tensor<2x32xf32>
  %y = math.tanh %sums : tensor<2x32xf32>
  return %y : tensor<2x32xf32>
}
