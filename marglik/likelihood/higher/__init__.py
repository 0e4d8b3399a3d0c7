"""Higher-order inference for regressions without random effects: r* and its relatives."""
