"""The steps. Each takes one contract and the context, and gives another or raises."""
