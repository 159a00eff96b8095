"""Two launchers of one kernel, and a third that cannot be ported."""
