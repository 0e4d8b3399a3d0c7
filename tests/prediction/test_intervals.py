"""The bootstrap's three intervals for a biased estimate, where they differ."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import marglik as ml


@pytest.mark.parametrize(
    ("method", "centre"), [("percentile", 12.0), ("basic", 8.0), ("normal", 8.0)]
)
def test_basic_and_normal_intervals_take_off_the_bias(method, centre):
    values = stats.norm(12, 1).ppf((np.arange(4000) + 0.5) / 4000)
    replicates = ml.Bootstrap(
        table=pd.DataFrame({"x": values}),
        estimate=pd.Series({"x": 10.0}),
        weights=np.full(4000, 1 / 4000),
        method="bootstrap",
        seed=0,
        failures={},
    )
    expected = centre + np.array([-1.96, 1.96])
    assert replicates.interval(0.95, method).loc["x"].tolist() == pytest.approx(expected, abs=0.01)
