"""Turns the matrix products that a source spells out with `*` and `+` into `dot`."""
