"""Ports Triton kernels to JAX Pallas, checks them against the original, and tunes them."""
