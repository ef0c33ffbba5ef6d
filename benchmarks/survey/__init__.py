"""`make bench-survey`: every feature's time and memory, on an input and on ten times that."""
