"""`max-evol chat`: a conversation over the same runs that the commands start."""
