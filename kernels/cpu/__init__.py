"""The default backend: SIMD kernels in C, one call a step. It never imports torch."""
