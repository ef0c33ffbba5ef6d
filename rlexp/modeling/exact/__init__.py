"""`numerics=exact`: arithmetic whose bits depend on no layout, batch or processor.

It rests on two kinds of operation: those that IEEE 754 rounds in one way only (+, -, x, /), taken
one at a time, and sums of integers, which do not round at all.
"""
