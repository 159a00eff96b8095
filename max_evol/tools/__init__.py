"""Everything deterministic: capture, the compiler, verification, timing and the search."""
