"""Mosaic TPU."""
