"""Runs a port's jaxpr in NumPy with the GPU's semantics, watching every access to memory.

Pallas's interpreters clamp addresses, order the grid and spread NaN where the hardware does not.
"""
