"""`max-evol eval`: suites of cases, the trials that run them, and their scores."""
