import json

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.interface.cli import main
from marglik.models.families import find_family

X = np.array([-1.0, -0.4, 0.1, 0.3, 2.0, 0.8])


@pytest.mark.filterwarnings("ignore::marglik.ReliabilityWarning")
@pytest.mark.parametrize(
    ("family", "held", "method"),
    [("student_t(3)", None, "auto"), ("log_weibull", None, "auto"), ("huber", 2.0, "hamiltonian")],
)
def test_the_truths_rank_is_uniform_at_one_fixed_truth(family, held, method):
    """That is what it is for the intervals to be exact at every level."""
    rng, ranks = np.random.default_rng(1), []
    for seed in range(120):
        y = 5 - X + 2 * find_family(family, None).errors(X.shape, rng)
        model = ml.Model("y ~ x", {"y": y, "x": X}, family, dispersion=held)
        draws = ml.sample(model, 290, 1, target="conditional", method=method, seed=seed).posterior
        below = [draws["coef"].data[0, ::10] < [5, -1]]
        below += [] if held else [draws["sigma"].data[0, ::10] < 2]
        ranks.append(np.column_stack(below).sum(axis=0))
    for column in np.array(ranks).T:
        assert stats.chisquare(np.bincount(column // 5, minlength=6)).pvalue > 1e-3


def test_the_monte_carlo_errors_cover_students_answers():
    model = ml.Model("y ~ x", {"y": [1.2, 0.1, 2.5, 1.9, 4.4, 1.0], "x": X})
    fit = ml.fit(model)
    exact = stats.t(4, fit.coef["x"], fit.se["x"]).interval(0.9)
    truth, scores = [*exact, fit.coef_table["p_value"]["x"]], []
    for seed in range(100):
        draws = ml.sample(model, target="conditional", seed=seed, workers=1)
        row = ml.conditional_intervals(draws, 0.9).loc["x"].to_numpy()
        scores.append((row[:3] - truth) / row[3:])
    assert ((np.abs(scores) < 1.96).mean(axis=0) >= 0.88).all()
    assert (np.std(scores, axis=0) > 0.7).all()


def test_one_cauchy_observation():
    model = ml.Model("y ~ 1", {"y": [1.32]}, "cauchy", dispersion=1)
    row = ml.conditional_intervals(ml.sample(model, 10_000, target="conditional", seed=1)).iloc[0]
    truth = [*stats.cauchy(1.32).interval(0.95), 2 * stats.cauchy(1.32).cdf(0)]
    assert (np.abs(row.to_numpy()[:3] - truth) < 4 * row.to_numpy()[3:]).all()


def test_refusals():
    data = {"y": [1, 3, 2, 6, 5, 9], "x": X, "g": [0, 0, 1, 1, 2, 2]}
    for model in (
        ml.Model("y ~ x", data, "poisson"),
        ml.Model("y ~ (1 | g)", data),
        ml.Model("y ~ 1", data, dispersion="~ x"),
        ml.NonlinearModel("y ~ exp(b * x)", data, {"b": 1}),
    ):
        with pytest.raises(ml.InputError, match="regression-scale"):
            ml.sample(model, target="conditional")
    with pytest.raises(ml.InputError, match="no configuration"):
        ml.sample(ml.Model("y ~ 1", {"y": [1.0]}, "logistic"), target="conditional")
    with pytest.raises(ml.InputError, match="target='conditional'"):
        ml.conditional_intervals(ml.sample(ml.Model("y ~ x", data), seed=1))


def test_the_command_line(capsys):
    command = ["sample", "darwin_differences", "diff ~ 1", "--target", "conditional", "--seed", "1"]
    assert main([*command, "--dispersion", "40", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)["summary"]["(Intercept)"]
    assert row["sd"] == pytest.approx(40 / np.sqrt(15), rel=0.05)
    assert main([*command, "--family", "student_t(4)"]) == 0
    assert "conditional on the configuration" in capsys.readouterr().out
