"""The four agents. They decide what to try; only tools give a verdict or a time."""
