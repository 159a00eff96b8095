"""What the agents look things up in: installed docstrings, porting notes, past fixes, added docs."""
