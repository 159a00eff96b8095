"""The kernels that come with max_evol. A wheel has a copy, which setup.py makes."""

from pathlib import Path

_COPY = Path(__file__).with_name("kernels")
ROOT = _COPY if _COPY.is_dir() else Path(__file__).parents[2]
PREFIX = "bundled:"
