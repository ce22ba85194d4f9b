"""Fused Gaussian routing for CPUs, in Numba."""
