"""int8 kernels that run the backbone on x86 processors with VNNI (byte dot-product instructions).

`packing` quantizes the weights, `codegen` emits LLVM IR through `ir_builder`, `jit` compiles and
loads it, and `transformer` schedules the kernel calls for an image. All of them follow `layout`.
"""
