"""Evolution against random search, replayed over tables of timed schedules."""
