"""The ways to reach a machine, one file each."""
