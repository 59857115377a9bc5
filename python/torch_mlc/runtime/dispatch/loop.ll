; The loop that runs a list of commands. `commands.py` writes the list, and `cpu.py` and `gpu.py`
; the kernels' descriptions. After an edit, run `python -m tools.build_dispatch`.
;
; Each entry point returns 0, or the failed command's number plus one in the high half and its
; status in the low half. Whatever it calls is passed in, so the object needs no linking.

; An argument's value is `roots[root] + offset`. Root 0 is zero, which makes the offset a number.
%Argument = type { i64, i64 }
%Command = type { ptr, i64, [0 x %Argument] }  ; The kernel, the count of arguments, and those.

%CpuKernel = type { ptr, i64, i64 }  ; The code, the blocks, and the least blocks for a thread.

%Extents = type [7 x i32]  ; The grid, the block, and the bytes of shared memory.
%GpuKernel = type { ptr, %Extents, i32, ptr, i64, ptr }  ; Then its attributes and its tensor maps.
; The argument and the offset from it, a mask for the map's second word, and the driver's operands.
%TensorMap = type { i64, i64, i64, i32, i32, i32, [5 x i64], [5 x i64], [5 x i32], [5 x i32] }
%Driver = type { ptr, ptr, ptr }  ; The functions that launch, encode a map, and update a node.
%Node = type { ptr, [0 x i64] }  ; A kernel of a graph, and the arguments that it was last given.

%CUlaunchConfig = type { %Extents, ptr, ptr, i32 }
%CUDA_KERNEL_NODE_PARAMS_v2 = type { ptr, %Extents, ptr, ptr, ptr, ptr }
%CUtensorMap = type [16 x i64]

define private i64 @count_of(ptr %command) alwaysinline {
  %at = getelementptr %Command, ptr %command, i64 0, i32 1
  %count = load i64, ptr %at
  ret i64 %count
}

define private ptr @after(ptr %command) alwaysinline {
  %count = call i64 @count_of(ptr %command)
  %next = getelementptr %Command, ptr %command, i64 0, i32 2, i64 %count
  ret ptr %next
}

define private i64 @failure(i64 %done, i32 %status) alwaysinline {
  %high = shl i64 %done, 32
  %low = zext i32 %status to i64
  %both = or i64 %high, %low
  ret i64 %both
}

; Writes the arguments to `values`, and tells whether that changed any.
define private i1 @gather(ptr %command, ptr %roots, ptr %values) alwaysinline {
entry:
  %count = call i64 @count_of(ptr %command)
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %next, %body ]
  %changed = phi i1 [ false, %entry ], [ %any, %body ]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %body, label %exit
body:
  %argument.at = getelementptr %Command, ptr %command, i64 0, i32 2, i64 %i
  %argument = load %Argument, ptr %argument.at
  %root = extractvalue %Argument %argument, 0
  %offset = extractvalue %Argument %argument, 1
  %base.at = getelementptr i64, ptr %roots, i64 %root
  %base = load i64, ptr %base.at
  %value = add i64 %base, %offset
  %value.at = getelementptr i64, ptr %values, i64 %i
  %old = load i64, ptr %value.at
  store i64 %value, ptr %value.at
  %differs = icmp ne i64 %old, %value
  %any = or i1 %changed, %differs
  %next = add i64 %i, 1
  br label %test
exit:
  ret i1 %changed
}

; A CPU kernel takes its arguments, and then a pointer to a status in which it sets fault bits.
define private i32 @run_one(ptr %command, ptr %roots, ptr %parallel_for) noinline nounwind {
  %count = call i64 @count_of(ptr %command)
  %length = add i64 %count, 1
  %words = alloca i64, i64 %length
  %status.at = alloca i64
  store i64 0, ptr %status.at
  call i1 @gather(ptr %command, ptr %roots, ptr %words)
  %last = getelementptr i64, ptr %words, i64 %count
  store ptr %status.at, ptr %last
  %kernel.at = load ptr, ptr %command
  %kernel = load %CpuKernel, ptr %kernel.at
  %code = extractvalue %CpuKernel %kernel, 0
  %blocks = extractvalue %CpuKernel %kernel, 1
  %grain = extractvalue %CpuKernel %kernel, 2
  %error = call i32 %parallel_for(i64 0, i64 %blocks, i64 %grain, ptr %code, ptr %words)
  %failed = icmp ne i32 %error, 0
  %sign = select i1 %failed, i32 u0x80000000, i32 0
  %wide = load i64, ptr %status.at
  %faults = trunc i64 %wide to i32
  %status = or i32 %faults, %sign
  ret i32 %status
}

define i64 @run_on_cpu(ptr %first, i64 %count, ptr %roots, ptr %parallel_for) nounwind {
entry:
  br label %body
body:
  %i = phi i64 [ 0, %entry ], [ %done, %test ]
  %command = phi ptr [ %first, %entry ], [ %next, %test ]
  %status = call i32 @run_one(ptr %command, ptr %roots, ptr %parallel_for)
  %done = add i64 %i, 1
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %test
test:
  %next = call ptr @after(ptr %command)
  %more = icmp ult i64 %done, %count
  br i1 %more, label %body, label %exit
fail:
  %result = call i64 @failure(i64 %done, i32 %status)
  ret i64 %result
exit:
  ret i64 0
}

; The map of a null buffer is zeros: a graph's node is given that buffer later.
define private i32 @encode(ptr %map, ptr %values, ptr %out, ptr %driver) alwaysinline {
entry:
  %argument = load i64, ptr %map
  %buffer.at = getelementptr i64, ptr %values, i64 %argument
  %buffer = load i64, ptr %buffer.at
  store volatile %CUtensorMap zeroinitializer, ptr %out
  %is_null = icmp eq i64 %buffer, 0
  br i1 %is_null, label %skip, label %call
call:
  %fields = load %TensorMap, ptr %map
  %offset = extractvalue %TensorMap %fields, 1
  %mask = extractvalue %TensorMap %fields, 2
  %type = extractvalue %TensorMap %fields, 3
  %rank = extractvalue %TensorMap %fields, 4
  %swizzle = extractvalue %TensorMap %fields, 5
  %sizes = getelementptr %TensorMap, ptr %map, i64 0, i32 6
  %strides = getelementptr %TensorMap, ptr %map, i64 0, i32 7
  %box = getelementptr %TensorMap, ptr %map, i64 0, i32 8
  %steps = getelementptr %TensorMap, ptr %map, i64 0, i32 9
  %address = add i64 %buffer, %offset
  %function.at = getelementptr %Driver, ptr %driver, i64 0, i32 1
  %function = load ptr, ptr %function.at
  ; Not interleaved, promoted to L2 by 256 bytes, and filled with zeros.
  %status = call i32 %function(ptr %out, i32 %type, i32 %rank, i64 %address, ptr %sizes,
    ptr %strides, ptr %box, ptr %steps, i32 0, i32 %swizzle, i32 3, i32 0)
  %word.at = getelementptr i64, ptr %out, i64 1
  %word = load i64, ptr %word.at
  %masked = and i64 %word, %mask
  store i64 %masked, ptr %word.at
  ret i32 %status
skip:
  ret i32 0
}

; Launches on the stream `target`. With a `node`, updates that in the graph `target` instead.
; The status of a failure to encode has its sign bit set.
define private i32 @submit(ptr %command, ptr %roots, ptr %driver, ptr %target, ptr %node)
    noinline nounwind {
entry:
  %config = alloca %CUlaunchConfig
  %settings = alloca %CUDA_KERNEL_NODE_PARAMS_v2
  %kernel.at = load ptr, ptr %command
  %kernel = load %GpuKernel, ptr %kernel.at
  %function = extractvalue %GpuKernel %kernel, 0
  %extents = extractvalue %GpuKernel %kernel, 1
  %map_count = extractvalue %GpuKernel %kernel, 4
  %maps = extractvalue %GpuKernel %kernel, 5
  %count = call i64 @count_of(ptr %command)
  %total = add i64 %count, %map_count
  %scratch = alloca i64, i64 %count
  %pointers = alloca ptr, i64 %total
  %encoded = alloca %CUtensorMap, i64 %map_count, align 128
  %has_node = icmp ne ptr %node, null
  %last_values = getelementptr %Node, ptr %node, i64 0, i32 1
  %values = select i1 %has_node, ptr %last_values, ptr %scratch
  %changed = call i1 @gather(ptr %command, ptr %roots, ptr %values)
  %is_due = select i1 %has_node, i1 %changed, i1 true
  %blocks = extractvalue %Extents %extents, 0
  %has_blocks = icmp ne i32 %blocks, 0  ; The driver refuses an empty grid.
  %goes = and i1 %is_due, %has_blocks
  br i1 %goes, label %test, label %skip
test:
  %i = phi i64 [ 0, %entry ], [ %next, %point ]
  %more = icmp ult i64 %i, %total
  br i1 %more, label %body, label %ready
body:
  %value = getelementptr i64, ptr %values, i64 %i
  %is_map = icmp uge i64 %i, %count
  br i1 %is_map, label %encode, label %point
encode:
  %number = sub i64 %i, %count
  %map = getelementptr %TensorMap, ptr %maps, i64 %number
  %out = getelementptr %CUtensorMap, ptr %encoded, i64 %number
  %status = call i32 @encode(ptr %map, ptr %values, ptr %out, ptr %driver)
  %is_refused = icmp ne i32 %status, 0
  br i1 %is_refused, label %refused, label %point
point:
  %parameter = phi ptr [ %value, %body ], [ %out, %encode ]
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %parameter, ptr %pointer.at
  %next = add i64 %i, 1
  br label %test
ready:
  br i1 %has_node, label %update, label %launch
launch:
  %attribute_count = extractvalue %GpuKernel %kernel, 2
  %attributes = extractvalue %GpuKernel %kernel, 3
  %config.0 = insertvalue %CUlaunchConfig poison, %Extents %extents, 0
  %config.1 = insertvalue %CUlaunchConfig %config.0, ptr %target, 1
  %config.2 = insertvalue %CUlaunchConfig %config.1, ptr %attributes, 2
  %config.3 = insertvalue %CUlaunchConfig %config.2, i32 %attribute_count, 3
  store %CUlaunchConfig %config.3, ptr %config
  %launcher = load ptr, ptr %driver
  %launched = call i32 %launcher(ptr %config, ptr %function, ptr %pointers, ptr null)
  ret i32 %launched
update:
  %settings.0 = insertvalue %CUDA_KERNEL_NODE_PARAMS_v2 zeroinitializer, ptr %function, 0
  %settings.1 = insertvalue %CUDA_KERNEL_NODE_PARAMS_v2 %settings.0, %Extents %extents, 1
  %settings.2 = insertvalue %CUDA_KERNEL_NODE_PARAMS_v2 %settings.1, ptr %pointers, 2
  store %CUDA_KERNEL_NODE_PARAMS_v2 %settings.2, ptr %settings
  %handle = load ptr, ptr %node
  %updater.at = getelementptr %Driver, ptr %driver, i64 0, i32 2
  %updater = load ptr, ptr %updater.at
  %updated = call i32 %updater(ptr %target, ptr %handle, ptr %settings)
  ret i32 %updated
refused:
  %marked = or i32 %status, u0x80000000
  ret i32 %marked
skip:
  ret i32 0
}

; `nodes` is null, or has a `Node` for each command.
define i64 @run_on_gpu(ptr %first, i64 %count, ptr %roots, ptr %driver, ptr %target, ptr %nodes)
    nounwind {
entry:
  %has_nodes = icmp ne ptr %nodes, null
  br label %body
body:
  %i = phi i64 [ 0, %entry ], [ %done, %test ]
  %command = phi ptr [ %first, %entry ], [ %next, %test ]
  %node = phi ptr [ %nodes, %entry ], [ %next_node, %test ]
  %status = call i32 @submit(ptr %command, ptr %roots, ptr %driver, ptr %target, ptr %node)
  %done = add i64 %i, 1
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %test
test:
  %next = call ptr @after(ptr %command)
  %length = call i64 @count_of(ptr %command)
  %beyond = getelementptr %Node, ptr %node, i64 0, i32 1, i64 %length
  %next_node = select i1 %has_nodes, ptr %beyond, ptr null
  %more = icmp ult i64 %done, %count
  br i1 %more, label %body, label %exit
fail:
  %result = call i64 @failure(i64 %done, i32 %status)
  ret i64 %result
exit:
  ret i64 0
}
