"""The chance of each category."""

from typing import Any

import numpy as np
from scipy import special

from marglik.numerics.arrays import Floats
from marglik.prediction.whole import Outlook


class Chances(Outlook):
    """It works on each category's logit; for the link, on its log odds against the first."""

    def working(self, eta: Floats, weights: Floats, more: Any) -> Floats:
        chances = np.tensordot(weights, self.rows.family.mean(eta), 1).clip(1e-300)
        if self.request.scale == "link":
            return np.log(chances / chances[:, :1])
        return np.log(chances / (chances @ (1 - np.eye(chances.shape[1]))))

    def shown(self, working: Floats) -> Floats:
        if self.request.scale == "link":
            return working
        return special.expit(working) * np.reshape(self.request.units(self.rows), (-1, 1))
