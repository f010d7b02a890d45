"""A small JIT: a kernel builder, LLVM, an object cache, a thread pool and launch lists."""
