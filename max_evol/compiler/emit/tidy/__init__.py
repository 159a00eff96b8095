"""Rewrites of a port's Python that are for its reader. None changes what JAX traces."""
