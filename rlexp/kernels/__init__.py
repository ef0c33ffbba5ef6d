"""Faster ways to do what torch does. Each gives the same result but for rounding."""
