"""Published methods that lower the error at no cost in cycles, and the rounding of weights."""
