"""`max-evol mcp`: max_evol as a sub-agent of a coding agent."""
