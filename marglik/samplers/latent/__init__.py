"""Sampling and integrating the effects of any joint density."""
