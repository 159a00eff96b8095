"""The search over schedules, and kernel_db, which remembers it."""
