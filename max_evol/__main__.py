"""`python -m max_evol` is the `max-evol` command."""

from max_evol.cli import main

main()
