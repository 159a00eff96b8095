"""What the agents look things up in: installed docstrings, porting notes, fixes, added docs."""
