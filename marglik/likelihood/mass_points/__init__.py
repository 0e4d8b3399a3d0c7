"""Nonparametric maximum likelihood: effects that take a few values (Laird 1978; Aitkin 1999)."""
