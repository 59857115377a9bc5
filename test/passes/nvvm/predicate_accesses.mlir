// RUN: mlc-opt %s --mlc-predicate-accesses | FileCheck %s

module {
  gpu.module @stencil_code attributes {mlc.jam = [1, 4]} {
    // CHECK-LABEL: gpu.func @stencil
    // CHECK-NOT: scf.if
    gpu.func @stencil(%x: memref<64xbf16>, %y: memref<64xi8>, %i: index, %p: i1, %byte: vector<1xi8>) kernel {
      %zeros = arith.constant dense<0.0> : vector<8xbf16>
      %zero = arith.constant dense<0.0> : vector<1xbf16>
      // CHECK: arith.addi %arg2, %arg2
      // CHECK: has_side_effects "{{(mov.b32 \$[0-3], 0; )+}}@$5 ld.global.v4.u32 {$0, $1, $2, $3}, [$4];"
      %wide = scf.if %p -> vector<8xbf16> {
        %j = arith.addi %i, %i : index
        %v = vector.load %x[%j] {alignment = 16 : i64} : memref<64xbf16>, vector<8xbf16>
        scf.yield %v : vector<8xbf16>
      } else {
        scf.yield %zeros : vector<8xbf16>
      }
      // CHECK: "mov.b32 $0, 0; @$2 ld.global.u16 {$0}, [$1];"
      // CHECK: arith.trunci {{.*}} : i32 to i16
      %narrow = scf.if %p -> vector<1xbf16> {
        %v = vector.load %x[%i] {alignment = 2 : i64} : memref<64xbf16>, vector<1xbf16>
        scf.yield %v : vector<1xbf16>
      } else {
        scf.yield %zero : vector<1xbf16>
      }
      // CHECK: "@$2 st.global.u8 [$1], {$0};", "r,l,b,~{memory}"
      scf.if %p {
        vector.store %byte, %y[%i] {alignment = 1 : i64} : memref<64xi8>, vector<1xi8>
      }
      // CHECK-NOT: scf.if
      gpu.return
    }

    // CHECK-LABEL: gpu.func @kept
    // CHECK-NOT: llvm.inline_asm
    gpu.func @kept(%x: memref<64xf32>, %shared: memref<64xf32, 3>, %i: index, %p: i1, %v: vector<2xf32>) kernel {
      %negative = arith.constant dense<-0.0> : vector<2xf32>
      // The default's bits are not zeros.
      %signed = scf.if %p -> vector<2xf32> {
        %w = vector.load %x[%i] {alignment = 8 : i64} : memref<64xf32>, vector<2xf32>
        scf.yield %w : vector<2xf32>
      } else {
        scf.yield %negative : vector<2xf32>
      }
      scf.if %p {
        vector.store %v, %shared[%i] {alignment = 8 : i64} : memref<64xf32, 3>, vector<2xf32>
      }
      scf.if %p {
        vector.store %v, %x[%i] {alignment = 4 : i64} : memref<64xf32>, vector<2xf32>
      }
      scf.if %p {
        %j = arith.divui %i, %i : index
        vector.store %v, %x[%j] {alignment = 8 : i64} : memref<64xf32>, vector<2xf32>
      }
      scf.if %p {
        vector.store %v, %x[%i] {alignment = 8 : i64} : memref<64xf32>, vector<2xf32>
      } else {
        vector.store %negative, %x[%i] {alignment = 8 : i64} : memref<64xf32>, vector<2xf32>
      }
      gpu.return
    }
  }

  gpu.module @plain_code {
    // CHECK-LABEL: gpu.func @plain
    // CHECK-NEXT: scf.if
    gpu.func @plain(%x: memref<64xf32>, %i: index, %p: i1, %v: vector<2xf32>) kernel {
      scf.if %p {
        vector.store %v, %x[%i] {alignment = 8 : i64} : memref<64xf32>, vector<2xf32>
      }
      gpu.return
    }
  }
}
