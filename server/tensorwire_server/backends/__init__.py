"""What the kernels of one back end share: threads, compiling, memory and a call's context."""
