"""Gaussian routing for NVIDIA GPUs, in Triton."""
