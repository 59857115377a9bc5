// DEFINE: %{choose} = mlc-opt --mlir-print-local-scope --linalg-generalize-named-ops --mlc-bind-sizes --mlc-choose-library-calls

// RUN: %{choose}=target=cpu %s | FileCheck %s --check-prefix=CPU
// CPU-NOT: mlc.library_calls
// CPU: linalg.generic {{.*}}mlc.reason = "on a CPU

// RUN: %{choose}=target=sm_80 %s | FileCheck %s --check-prefix=UNTUNED
// UNTUNED: mlc.reason = "it is large, and no timing on this GPU has shown a generated kernel to be faster"

// An entry overrules the heuristic.
// RUN: sed 's/= {}}/= {"matmul of 1 x 256 x 1024 x 512 in bfloat16" = true}}/' %s \
// RUN:   | %{choose}=target=sm_90 | FileCheck %s --check-prefix=CHOSEN
// CHOSEN: mlc.reason = "the autotuner chose the library"

// It does not fire where our kernel is faster, against an entry, or without the dictionary.
// RUN: %{choose}=target=sm_90 %s | FileCheck %s --check-prefix=NONE
// RUN: sed 's/256x/16x/g' %s | %{choose}=target=sm_80 | FileCheck %s --check-prefix=NONE
// RUN: sed 's/= {}}/= {"matmul of 1 x 256 x 1024 x 512 in bfloat16" = false}}/' %s \
// RUN:   | %{choose}=target=sm_80 | FileCheck %s --check-prefix=NONE
// RUN: sed 's/^module attributes .*/module {/' %s | %{choose}=target=cpu | FileCheck %s --check-prefix=NONE
// NONE: linalg.generic
// NONE-NOT: mlc.reason
module attributes {mlc.library_calls = {}} {
  func.func @main(%x: tensor<256x512xbf16>, %w: tensor<512x1024xbf16>) -> tensor<256x1024xbf16> {
    %zero = arith.constant dense<0.0> : tensor<256x1024xbf16>
    %0 = linalg.matmul ins(%x, %w : tensor<256x512xbf16>, tensor<512x1024xbf16>)
                       outs(%zero : tensor<256x1024xbf16>) -> tensor<256x1024xbf16>
    return %0 : tensor<256x1024xbf16>
  }
}
