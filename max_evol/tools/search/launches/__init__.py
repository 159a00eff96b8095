"""Tunes each kernel of a port by its own time, so that one run tries a candidate for each."""
