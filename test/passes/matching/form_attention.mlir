// DEFINE: %{form} = mlc-opt %s --mlir-print-local-scope --mlc-bind-sizes --mlc-form-attention
// RUN: %{form}=target=sm_90 | FileCheck %s --implicit-check-not=math.exp --implicit-check-not=arith.select

// The mask becomes guards, and the last factor the scale. Only the cap is left of the logits.
// CHECK: %[[Q:.*]] = "mlc.view"(%arg0)
// CHECK: %[[K:.*]] = "mlc.view"(%arg1)
// CHECK: %[[S:.*]] = "mlc.scores"(%[[Q]], %[[K]]) {{.*}} -> tensor<1x96x96xf32>
// CHECK: %[[T:.*]] = linalg.generic {{.*}} ins(%[[S]] :
// CHECK-NEXT: ^bb0
// CHECK: math.exp2 {{.*}} fastmath<afn>
// CHECK: arith.divf {{.*}} fastmath<afn>
// CHECK: arith.select
// CHECK-NEXT: linalg.yield
// CHECK: "mlc.attention"(%[[T]], {{.*}} {scale = 8.0{{.*}} visible = affine_map<(d0, d1, d2) -> (d1 - d2)>}

// A finite mask is a guard too, since every row sees its own key.
// RUN: sed 's/hidden = arith.constant 0xFF800000/hidden = arith.constant -3.0e38/' %s > %t.finite
// RUN: mlc-opt %t.finite --mlir-print-local-scope --mlc-bind-sizes --mlc-form-attention | FileCheck %s
// Where the first row sees none, it must weigh all keys alike.
// RUN: sed 's/cmpi sle/cmpi slt/' %t.finite | mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-form-attention \
// RUN:   | FileCheck %s --check-prefix=KEPT
// KEPT: mlc.scores
// KEPT: arith.select
// KEPT: "mlc.attention"{{.*}} visible = affine_map<(d0, d1, d2) -> ()>

// So few rows would leave the GPU idle: 4 parts of the keys become a batch, and are joined.
// RUN: sed 's/96/1536/g' %s | mlc-opt --mlir-print-local-scope --mlc-bind-sizes --mlc-form-attention \
// RUN:   | FileCheck %s --check-prefix=SPLIT
// SPLIT: %[[PARTS:.*]]:2 = "mlc.attention"{{.*}} {safe, {{.*}} -> (tensor<4x1536x32xf32>,
// SPLIT: "mlc.view"(%[[PARTS]]#1)
// SPLIT: arith.maximumf

// A mask that is no window of positions gets a span, if there are enough scores to pay for it.
// DEFINE: %{odd} = sed 's/%%0 = arith.cmpi sle, %%j, %%i : index/%%0 = arith.cmpi ne, %%j, %%i : index/'
// RUN: %{odd} %s | sed 's/%%j, %%i/%%j, %%c/; s/%%i = linalg.index 0/%%c = arith.constant 7/; s/96/16384/g' \
// RUN:   | mlc-opt --mlc-bind-sizes --mlc-form-attention | FileCheck %s --check-prefix=SPAN
// RUN: %{odd} %s | mlc-opt --mlc-bind-sizes --mlc-form-attention | FileCheck %s --check-prefix=WHOLE
// SPAN: arith.maxsi
// SPAN: "mlc.attention"{{.*}}, tensor<1x128xi32>, tensor<1x128xi32>) ->
// WHOLE: "mlc.attention"{{.*}}xbf16>) ->

// Dropout becomes the factors, unless its mask follows from the scores.
// DEFINE: %{drop} = sed 's/%%1 = arith.truncf %%0 : f32 to bf16/%%m = arith.uitofp %%kept : i1 to f32 %%d = arith.mulf %%0, %%m : f32 %%e = arith.mulf %%eight, %%d : f32 %%1 = arith.truncf %%e : f32 to bf16/'
// RUN: %{drop} %s | mlc-opt --mlc-bind-sizes --mlc-form-attention | FileCheck %s --check-prefix=DROP
// DROP: arith.constant 8.0
// DROP: arith.select
// DROP: "mlc.attention"{{.*}}xbf16>, tensor<1x96x96xf32>) ->
// RUN: %{drop} %s | sed 's/%%m = arith.uitofp %%kept/%%c = arith.cmpf ogt, %%power, %%total : f32 %%m = arith.uitofp %%c/' \
// RUN:   | mlc-opt --mlc-bind-sizes --mlc-form-attention | FileCheck %s --check-prefix=NONE

// It does not fire on a CPU, if the weights are needed too, if they are normalised along the other
// axis, if the shift is no maximum, or if the heads are too wide.
// RUN: %{form}=target=cpu | FileCheck %s --check-prefix=NONE
// DEFINE: %{none} = mlc-opt --mlc-bind-sizes --mlc-form-attention | FileCheck %s --check-prefix=NONE
// RUN: sed 's/return %%out, %%out : !out, !out/return %%out, %%powers : !out, !s/; s/(!out, !out)/(!out, !s)/' %s | %{none}
// RUN: sed 's/^#total = .*/#total = affine_map<(i, j) -> (j)>/' %s | %{none}
// RUN: sed 's/arith.maximumf/arith.minimumf/' %s | %{none}
// RUN: sed 's/x64xbf16/x768xbf16/g' %s | %{none}
// NONE: math.exp
// NONE-NOT: mlc.attention

#each = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#total = affine_map<(i, j) -> (i)>
#sum = affine_map<(i, j, k) -> (i, j)>
#left = affine_map<(i, j, k) -> (i, k)>
!q = tensor<96x64xbf16>
!v = tensor<96x32xbf16>
!s = tensor<96x96xf32>
!p = tensor<96x96xbf16>
!row = tensor<96xf32>
!out = tensor<96x32xf32>

func.func @main(%q: !q, %k: !q, %v: !v, %mask: tensor<96x96xi1>) -> (!out, !out) {
  %hidden = arith.constant 0xFF800000 : f32
  %eight = arith.constant 8.0 : f32
  %zeros = arith.constant dense<0.0> : !s
  %scores = linalg.generic {indexing_maps = [#left, affine_map<(i, j, k) -> (j, k)>, #sum], iterator_types = ["parallel", "parallel", "reduction"]} ins(%q, %k : !q, !q) outs(%zeros : !s) {
  ^bb0(%a: bf16, %b: bf16, %sum: f32):
    %0 = arith.extf %a : bf16 to f32
    %1 = arith.extf %b : bf16 to f32
    %2 = arith.mulf %0, %1 : f32
    %3 = arith.addf %sum, %2 : f32
    linalg.yield %3 : f32
  } -> !s
  %logits = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]} ins(%scores : !s) outs(%zeros : !s) {
  ^bb0(%score: f32, %_: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %0 = arith.cmpi sle, %j, %i : index
    %1 = math.tanh %score : f32
    %2 = arith.mulf %1, %eight : f32
    %3 = arith.select %0, %2, %hidden : f32
    linalg.yield %3 : f32
  } -> !s
  %lowest = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.generic {indexing_maps = [#each, #row], iterator_types = ["parallel", "reduction"]} ins(%logits : !s) outs(%lowest : !row) {
  ^bb0(%logit: f32, %peak: f32):
    %0 = arith.maximumf %logit, %peak : f32
    linalg.yield %0 : f32
  } -> !row
  %powers = linalg.generic {indexing_maps = [#each, #row, #each], iterator_types = ["parallel", "parallel"]} ins(%logits, %peaks : !s, !row) outs(%zeros : !s) {
  ^bb0(%logit: f32, %peak: f32, %_: f32):
    %0 = arith.subf %logit, %peak : f32
    %1 = math.exp %0 : f32
    linalg.yield %1 : f32
  } -> !s
  %nothing = arith.constant dense<0.0> : !row
  %totals = linalg.generic {indexing_maps = [#each, #row], iterator_types = ["parallel", "reduction"]} ins(%powers : !s) outs(%nothing : !row) {
  ^bb0(%power: f32, %total: f32):
    %0 = arith.addf %power, %total : f32
    linalg.yield %0 : f32
  } -> !row
  %empty = tensor.empty() : !p
  %weights = linalg.generic {indexing_maps = [#each, #total, #each, #each], iterator_types = ["parallel", "parallel"]} ins(%powers, %totals, %mask : !s, !row, tensor<96x96xi1>) outs(%empty : !p) {
  ^bb0(%power: f32, %total: f32, %kept: i1, %_: bf16):
    %0 = arith.divf %power, %total : f32
    %1 = arith.truncf %0 : f32 to bf16
    linalg.yield %1 : bf16
  } -> !p
  %start = arith.constant dense<0.0> : !out
  %out = linalg.generic {indexing_maps = [#left, affine_map<(i, j, k) -> (k, j)>, #sum], iterator_types = ["parallel", "parallel", "reduction"]} ins(%weights, %v : !p, !v) outs(%start : !out) {
  ^bb0(%a: bf16, %b: bf16, %sum: f32):
    %0 = arith.extf %a : bf16 to f32
    %1 = arith.extf %b : bf16 to f32
    %2 = arith.mulf %0, %1 : f32
    %3 = arith.addf %sum, %2 : f32
    linalg.yield %3 : f32
  } -> !out
  return %out, %out : !out, !out
}
