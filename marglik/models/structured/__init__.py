"""Formula models on the general engine: correlated effects, heavy tails, modelled variances."""
