"""Where code that is not ours runs: warm, limited subprocesses, here or on another machine."""
