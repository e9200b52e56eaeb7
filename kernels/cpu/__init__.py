"""The default backend: SIMD kernels in C. It never imports torch."""
