"""Exact sparse derivatives of NumPy code: trace it, differentiate the graph, run it as a tape."""
