"""Mosaic GPU, for Hopper."""
