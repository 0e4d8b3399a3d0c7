"""The general engine: Laplace fits of any joint density."""
