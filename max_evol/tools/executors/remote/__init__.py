"""An executor on any machine that can start Python and carry bytes to it and back."""
