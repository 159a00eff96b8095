"""The state machine that takes a source through the twelve steps."""
