"""Triton kernels. Only CUDA tensors lead here, so that the rest of the package works without Triton."""
