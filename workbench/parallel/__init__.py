"""Splitting work over ranks. `grid` and `link` need no Paddle."""
