"""Triton kernels, each beside the function that launches it. Only batch sizes are left to run time."""
