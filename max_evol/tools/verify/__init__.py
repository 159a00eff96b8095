"""The validation ladder: syntax, lint, compile, shapes, numerics."""
