"""Checks a TPU port with no chip: by the real compiler, and in the TPU interpreter."""
