"""The `cuda` device: Triton kernels on torch tensors, replayed as CUDA graphs."""
