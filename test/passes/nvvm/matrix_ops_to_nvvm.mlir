// RUN: mlc-opt %s --split-input-file --verify-diagnostics --mlc-matrix-ops-to-nvvm --cse \
// RUN:   --mlir-print-local-scope | FileCheck %s --implicit-check-not='"mlc.'

!barriers = memref<4xi64, 3>

gpu.module @barriers_code {
  // A kernel with no boxes gets no more arguments.
  // CHECK-LABEL: gpu.module @barriers_code {
  // CHECK-NEXT: gpu.func @barriers(%arg0: memref<4xi64, 3>, %arg1: index, %arg2: index) kernel
  gpu.func @barriers(%b: !barriers, %i: index, %j: index) kernel {
    // CHECK: %[[ARRIVALS:.*]] = arith.constant 5 : i32
    // CHECK: %[[OWN:.*]] = llvm.inttoptr %{{.*}} : i32 to !llvm.ptr<3>
    // CHECK: nvvm.mbarrier.init %[[OWN]], %[[ARRIVALS]]
    "mlc.barrier_init"(%b, %i) {arrivals = 5} : (!barriers, index) -> ()
    // CHECK: nvvm.mbarrier.arrive %[[OWN]]
    "mlc.barrier_arrive"(%b, %i) {bytes = 0, operandSegmentSizes = array<i32: 1, 1, 0>} : (!barriers, index) -> ()
    // CHECK: %[[BYTES:.*]] = arith.constant 4096 : i32
    // CHECK: nvvm.mbarrier.arrive.expect_tx %[[OWN]], %[[BYTES]]
    "mlc.barrier_arrive"(%b, %i) {bytes = 4096, operandSegmentSizes = array<i32: 1, 1, 0>} : (!barriers, index) -> ()
    // A remote arrival keeps the default scope, which needs no fence.
    // CHECK: %[[REMOTE:.*]] = nvvm.mapa %[[OWN]]
    // CHECK: nvvm.mbarrier.arrive %[[REMOTE]] : !llvm.ptr<7>
    "mlc.barrier_arrive"(%b, %i, %j) {bytes = 0, operandSegmentSizes = array<i32: 1, 1, 1>} : (!barriers, index, index) -> ()
    // CHECK: nvvm.cp.async.mbarrier.arrive %[[OWN]] {{.*}}noinc = true
    "mlc.barrier_arrive_after_copies"(%b, %i) : (!barriers, index) -> ()
    // CHECK: scf.while
    // CHECK-NEXT: nvvm.mbarrier.try_wait %[[OWN]]
    "mlc.barrier_wait"(%b, %i, %j) : (!barriers, index, index) -> ()
    gpu.return
  }
}

// -----

!barriers = memref<4xi64, 3>
!global = memref<8192xf16>
!ring = memref<4096xf16, 3>
#tall = #mlc.tensor_map<0, [64, 128], [1, 64], [64, 32]>
#flat = #mlc.tensor_map<0, [64, 128], [1, 64], [64, 8]>

// One argument for each distinct pair of a buffer and a map, after the sizes.
// CHECK-LABEL: gpu.module @copies_code
// CHECK-SAME: mlc.tensor_maps = [{argument = 1 : i64, item_bytes = 2 : i64, tensor = #mlc.tensor_map<{{[^>]*}}[64, 32]>},
// CHECK-SAME: {argument = 1 : i64, item_bytes = 2 : i64, tensor = #mlc.tensor_map<{{[^>]*}}[64, 8]>},
// CHECK-SAME: {argument = 0 : i64, item_bytes = 2 : i64, tensor = #mlc.tensor_map<{{[^>]*}}[64, 8]>}]
gpu.module @copies_code {
  // CHECK-NEXT: %arg5: i1, %[[TALL:.*]]: !llvm.ptr, %[[FLAT:.*]]: !llvm.ptr, %[[OTHER:.*]]: !llvm.ptr) kernel
  gpu.func @copies(%x: !global, %y: !global, %ring: !ring, %b: !barriers, %i: index, %valid: i1) kernel {
    // CHECK: nvvm.prefetch tensormap, %[[TALL]]
    "mlc.prefetch_box"(%y) {tensor = #tall, operandSegmentSizes = array<i32: 1, 0>} : (!global) -> ()
    // CHECK: nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.*}}, %[[TALL]], {{.*}} !llvm.ptr<3>, !llvm.ptr
    "mlc.copy_box"(%y, %ring, %i, %b, %i, %i, %i) {tensor = #tall, multicast = 0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 2>} : (!global, !ring, index, !barriers, index, index, index) -> ()
    // CHECK: %[[MASK:.*]] = arith.constant 3 : i16
    // CHECK: nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.*}}, %[[FLAT]], {{.*}} multicast_mask = %[[MASK]] {{.*}}!llvm.ptr<7>
    "mlc.copy_box"(%y, %ring, %i, %b, %i, %i, %i) {tensor = #flat, multicast = 3, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 2>} : (!global, !ring, index, !barriers, index, index, index) -> ()
    // CHECK: nvvm.cp.async.bulk.tensor.prefetch %[[OTHER]], box
    "mlc.prefetch_box"(%x, %i, %i) {tensor = #flat, operandSegmentSizes = array<i32: 1, 2>} : (!global, index, index) -> ()
    // CHECK: %[[READ:.*]] = arith.select %arg5, %c16_i32, %c0_i32
    // CHECK: nvvm.cp.async.shared.global {{.*}}, 16, cache = {{ *}}cg, %[[READ]]
    "mlc.copy_async"(%x, %i, %ring, %i, %valid) : (!global, index, !ring, index, i1) -> ()
    gpu.return
  }
}

// -----

!ring = memref<4096xbf16, 3>
!sums = vector<4xf32>

gpu.module @products_code {
  // CHECK-LABEL: gpu.func @warp
  gpu.func @warp(%ring: !ring, %i: index, %b: vector<4xbf16>, %x: !sums, %y: vector<2xf32>) kernel {
    // CHECK: nvvm.ldmatrix {{.*}}col
    %a = "mlc.load_matrices"(%ring, %i) {transposed} : (!ring, index) -> vector<8xbf16>
    // CHECK: nvvm.mma.sync {{.*}}bf16{{.*}}
    %0 = "mlc.warp_mma"(%a, %b, %x) : (vector<8xbf16>, vector<4xbf16>, !sums) -> !sums
    // CHECK-COUNT-6: nvvm.convert.float.to.tf32 {{.*}}rna
    // CHECK: nvvm.mma.sync {{.*}}tf32
    %1 = "mlc.warp_mma"(%x, %y, %0) : (!sums, vector<2xf32>, !sums) -> !sums
    gpu.return
  }

  // CHECK-LABEL: gpu.func @held
  gpu.func @held(%ring: !ring, %i: index, %left: vector<8xbf16>, %x: !sums) kernel {
    // A sum from zero ignores its registers.
    // CHECK: nvvm.wgmma.mma_async {{.*}}zero
    %zeros = arith.constant dense<0.0> : !sums
    %0 = "mlc.warpgroup_mma"(%ring, %i, %ring, %i, %zeros) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<128, 16, 1024, false>} : (!ring, index, !ring, index, !sums) -> !sums
    // CHECK: "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {$0, $1, $2, $3}, {$8, $9, $10, $11}, $12, 1, 1, 1, 1;", "=f,=f,=f,=f,0,1,2,3,r,r,r,r,l"
    %1 = "mlc.warpgroup_mma_held"(%left, %ring, %i, %x) {rhs_matrix = #mlc.matrix<32, 2048, 256, true>} : (vector<8xbf16>, !ring, index, !sums) -> !sums
    // CHECK: nvvm.wgmma.wait.group.sync.aligned 1
    %2 = "mlc.warpgroup_wait"(%0) {pending = 1} : (!sums) -> !sums
    gpu.return
  }

  // CHECK-LABEL: gpu.func @warpgroup
  gpu.func @warpgroup(%ring: !ring, %i: index, %x: !sums) kernel {
    %c32 = arith.constant 32 : index
    %j = arith.addi %i, %c32 : index
    // The low words: 1 << 16 for a leading offset of 16, and 128 << 16 plus 32 elements.
    // The high words: 1 << 62 | 64 << 32, and 3 << 62 | 16 << 32.
    // CHECK: arith.addi %[[SHARED:.*]], %c65536_i32
    // CHECK: arith.constant 4611686293305294848 : i64
    // CHECK: arith.addi %[[SHARED]], %c8388612_i32
    // CHECK: arith.constant -4611685949707911168 : i64
    // CHECK: nvvm.wgmma.mma_async {{.*}}m = 64, n = 8, k = 16{{.*}}A{{.*}}row{{.*}}B{{.*}}row
    %0 = "mlc.warpgroup_mma"(%ring, %i, %ring, %j, %x) {lhs_matrix = #mlc.matrix<128, 16, 1024, false>, rhs_matrix = #mlc.matrix<32, 2048, 256, true>} : (!ring, index, !ring, index, !sums) -> !sums
    // NVVM's own ops stay.
    // CHECK: nvvm.wgmma.commit.group.sync.aligned
    nvvm.wgmma.commit.group.sync.aligned
    // CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 0
    // CHECK: llvm.inline_asm has_side_effects {{.*}}"", "=f,=f,=f,=f,0,1,2,3,~{memory}"
    %1 = "mlc.warpgroup_wait"(%0) : (!sums) -> !sums
    gpu.return
  }
}

// -----

gpu.module @not_an_argument_code {
  memref.global "private" @table : memref<64xf16> = uninitialized
  gpu.func @not_an_argument() kernel {
    %x = memref.get_global @table : memref<64xf16>
    // expected-error @below {{the source of 'mlc.prefetch_box' must be an argument of the kernel}}
    "mlc.prefetch_box"(%x) {tensor = #mlc.tensor_map<0, [64], [1], [64]>, operandSegmentSizes = array<i32: 1, 0>} : (memref<64xf16>) -> ()
    gpu.return
  }
}

// -----

// Barrier 0 is the whole block's.
// CHECK-LABEL: gpu.func @warpgroup_barrier
// CHECK: %[[NUMBER:.*]] = arith.addi %{{.*}}, %c1_i32
// CHECK: nvvm.barrier id = %[[NUMBER]] number_of_threads = %c128_i32
gpu.module @warpgroup_barrier_code {
  gpu.func @warpgroup_barrier() kernel {
    "mlc.synchronize_warpgroup"() : () -> ()
    gpu.return
  }
}
