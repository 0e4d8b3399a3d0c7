"""Multinomial and Dirichlet-multinomial models against nnet, TMB, the binomial and quadrature."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import marglik as ml
from marglik.checks import compositions
from marglik.interface.cli import main
from marglik.models.families import Response
from marglik.models.families.multinomial import DirichletMultinomial
from marglik.samplers.runner import Runner
from tests.support import DATA, assert_right

PEERS = json.loads((DATA / "frailty" / "peers.json").read_text())
COUNTS, KIDNEY = pd.read_csv(DATA / "frailty" / "counts.csv"), ml.datasets.load("kidney")
MIXED = "cbind(a, b, c) ~ x + (1 | g)"
FAMILIES = ["multinomial", "dirichlet_multinomial"]


@pytest.fixture(scope="module", params=FAMILIES)
def mixed(request):
    return ml.fit(ml.Model(MIXED, COUNTS, request.param))


def grid_of_effects(fit, count=161):
    """A product rule for the two effects of one level."""
    scores = np.linspace(-7, 7, count)
    sds, scores = fit.random_sd["g"].to_numpy(), np.dstack(np.meshgrid(scores, scores))
    scores = scores.reshape(-1, 2)
    root = np.linalg.cholesky(fit.random_corr["g"].to_numpy() * sds * sds[:, None])
    return scores @ root.T, special.softmax(-0.5 * (scores**2).sum(axis=1))


def chances(eta):
    return special.softmax(np.column_stack([np.zeros(len(eta)), eta]), axis=1)


def test_a_factor_against_nnet():
    fit, peer = ml.fit(ml.Model("disease ~ age + female", KIDNEY, "multinomial")), PEERS["nnet"]
    assert fit.loglik == pytest.approx(peer["loglik"], abs=1e-7)
    assert ((fit.coef - pd.Series(peer["coef"])).abs() < 1e-4 * fit.se).all()
    assert fit.se.to_numpy() == pytest.approx(peer["se"], rel=1e-4)
    assert fit.fitted[:3].to_numpy() == pytest.approx(np.array(peer["fitted"]), abs=1e-6)
    assert fit.predict().estimate.unstack().to_numpy() == pytest.approx(fit.fitted.to_numpy())
    assert fit.refit(KIDNEY.disease).loglik == pytest.approx(fit.loglik)


def test_correlated_effects_against_tmb(mixed):
    peer = PEERS[mixed.model.family.name]
    assert mixed.loglik == pytest.approx(peer["loglik"], abs=1e-6)
    expected = [*peer["coef"], *peer["others"]]
    assert mixed.parameters.estimate.to_numpy() == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert np.sqrt(np.diag(mixed.covariance_matrix))[:4] == pytest.approx(peer["se"], rel=1e-3)


def test_the_first_category_does_not_matter(mixed):
    other = ml.fit(ml.Model("cbind(c, a, b) ~ x + (1 | g)", COUNTS, mixed.model.family.name))
    assert other.loglik == pytest.approx(mixed.loglik, abs=1e-6)
    found, expected = (fit.predict(COUNTS[:2]).sort_index() for fit in (other, mixed))
    assert found.estimate.to_numpy() == pytest.approx(expected.estimate.to_numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "two", "more"),
    [("multinomial", "binomial", {}), (FAMILIES[1], "betabinomial", {"dispersion": "~ x"})],
)
def test_two_categories_are_binomial(family, two, more):
    data, right = COUNTS.assign(w=COUNTS.index % 3 + 1), " ~ x + offset(x^2 / 4) + (1 | g)"
    own = ml.fit(ml.Model("cbind(a, b)" + right, data, family, weights="w", **more))
    model = ml.Model("cbind(b, a)" + right, data, two, weights="w", **more)
    other = ml.fit(model, integration="laplace")
    assert own.loglik == pytest.approx(other.loglik, abs=1e-6)
    assert own.parameters.to_numpy() == pytest.approx(other.parameters.to_numpy(), rel=2e-3)
    new, asked = {"x": [0.3, 1.0], "g": [2, 99]}, {"new_groups": True, "scale": "link"}
    found = own.predict(new, **asked).xs("b", level="category")
    expected = other.predict(new, uncertainty=["fixed", "random", "variances"], **asked)
    assert found.to_numpy()[:, :2] == pytest.approx(expected.to_numpy()[:, :2], rel=2e-3)


@given(st.floats(-8, 30), st.lists(st.integers(0, 300), min_size=3, max_size=3))
def test_the_dirichlet_multinomial_keeps_its_digits(log_shape, counts):
    y, eta = np.array([counts], float), np.array([[0.7, -3.0]])
    p, shape = chances(eta)[0], np.exp(log_shape)
    expected = stats.multinomial.logpmf(counts, sum(counts), p)
    for count, a, sign in zip(
        [*counts, sum(counts)], [*p * shape, shape], [1, 1, 1, -1], strict=True
    ):
        expected += sign * np.log1p(np.arange(count) / a).sum()
    response = Response(y, y.sum(axis=1), np.ones(1))
    found = DirichletMultinomial().log_likelihood(response, eta, log_shape)
    assert found[0] == pytest.approx(expected, abs=1e-9)


def test_no_overdispersion_is_a_boundary_fit():
    data = {"a": [10, 11] * 20, "b": [20, 19] * 20, "c": [5, 5] * 20}
    plain, fit = (ml.fit(ml.Model("cbind(a, b, c) ~ 1", data, family)) for family in FAMILIES)
    assert fit.dispersion == np.inf
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-5)


def test_marginal_chances_and_simulations_against_quadrature(mixed):
    effects, weights = grid_of_effects(mixed)
    p = chances(mixed.coef.to_numpy().reshape(2, 2) @ [1, 0.5] + effects)
    found = mixed.predict({"x": [0.5]}, "marginal", scale="count", trials=20)
    assert found.estimate.to_numpy() == pytest.approx(20 * weights @ p, abs=0.01)
    drawn = mixed.simulate(data={"x": [0.5] * 20_000, "g": range(20_000)}, trials=20, seed=1)[0]
    wider = 1 + 19 / (1 + mixed.dispersion) if mixed.model.family.dispersion else 1
    variance = 20 * wider * weights @ (p * (1 - p)) + 400 * (weights @ p**2 - (weights @ p) ** 2)
    assert (drawn.sum(axis=1) == 20).all()
    assert (np.abs(drawn.mean(axis=0) - 20 * weights @ p) < 4 * np.sqrt(variance / 20_000)).all()
    assert drawn.var(axis=0) == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize(("few", "close"), [(6, 0.005), (0, 0.07)], ids=["joint", "carried"])
def test_one_step_tails_against_quadrature(mixed, few, close, monkeypatch):
    monkeypatch.setattr(compositions, "_FEW", few)
    (effects, weights), rows = grid_of_effects(mixed, 81), np.flatnonzero(COUNTS.g == 3)
    fixed, loadings = mixed._effects_apart()
    y, shape, expected = mixed.model.response.y[rows], mixed.dispersion, []
    for counts, eta in zip(y, fixed[rows], strict=True):
        p = chances(eta + effects)
        for k in range(2):
            left, own, later = int(counts[k:].sum()), p[:, k], p[:, k + 1 :].sum(axis=1)
            law = stats.binom(left, own / (own + later))
            law = law if np.isnan(shape) else stats.betabinom(left, shape * own, shape * later)
            masses = law.pmf(np.arange(counts[k] + 1)[:, None])
            expected.append(masses.sum(axis=0) @ weights)
            weights = weights * masses[-1] / (weights @ masses[-1])
    own, logs = (
        loadings[(2 * rows[:, None] + [0, 1]).ravel()],
        np.log(np.nan_to_num([shape] * 6, nan=1)),
    )
    with Runner(1, 1, None) as runner:
        tails = compositions.one_step_tails(mixed.model.family, y, fixed[rows], logs, own, runner)
    assert tails[1].ravel() == pytest.approx(expected, abs=close)


def test_one_step_residuals_are_normal_only_under_the_right_family(mixed):
    table = mixed.residuals("osa", seed=1)
    assert table.c.isna().all()
    scores = table[["a", "b"]].dropna().to_numpy()
    if mixed.model.family.dispersion:
        assert stats.kstest(scores.ravel(), "norm").pvalue > 0.05
        assert abs(np.corrcoef(scores.T)[0, 1]) < 0.2
    else:
        assert (scores**2).sum() > stats.chi2.isf(1e-6, scores.size)


def test_default_priors_are_the_binomial_s_and_ignore_the_order():
    def evidence(formula, family="multinomial"):
        model = ml.Model(formula, COUNTS[:12], family)
        return ml.evidence(model, method="importance", tolerance=0.02, seed=1, workers=1)

    for one, other in (
        (evidence("cbind(a, b) ~ I(x + 50)"), evidence("cbind(b, a) ~ x", "binomial")),
        (evidence("cbind(a, b, c) ~ x"), evidence("cbind(c, a, b) ~ x")),
    ):
        assert abs(one.log_evidence - other.log_evidence) < 4 * np.hypot(one.mcse, other.mcse)


def test_draws_and_a_bayes_factor_against_quadrature():
    data, grid = COUNTS[:6], np.linspace(-3, 3, 121)
    priors = ml.Priors(ml.Normal(0, 1))
    model = ml.Model("cbind(a, b, c) ~ 1", data, FAMILIES[1], priors=priors, dispersion=8.0)
    eta = np.dstack(np.meshgrid(grid, grid, indexing="ij")).reshape(-1, 2)
    p, logs = chances(eta), stats.norm.logpdf(eta).sum(axis=1)
    for y in data[["a", "b", "c"]].to_numpy():
        logs += stats.dirichlet_multinomial.logpmf(y, 8 * p, y.sum())
    weights = special.softmax(logs)
    found = ml.Draws(model, ml.sample(model, 1000, seed=1, workers=1)).predict(data[:1])
    assert (np.abs(found.estimate - weights @ p) < 4 * found.mcse).all()
    truth = np.log(weights.reshape(121, 121)[60].sum() / 0.05 / stats.norm.pdf(0))
    result = ml.bayes_factor(model, "b:(Intercept) = 0", tolerance=0.05, seed=1, workers=1)
    assert_right(result, truth, 1e-4)


def test_likelihood_ratios():
    formulas = "cbind(a, b, c) ~ 1", "cbind(a, b, c) ~ x", MIXED
    fits = [ml.fit(ml.Model(formula, COUNTS, FAMILIES[0])) for formula in formulas]
    table = ml.anova(*fits, ml.fit(ml.Model(MIXED, COUNTS, FAMILIES[1]))).table
    assert table["df"].tolist()[1:] == [2, 3, 1]
    expected = stats.chi2.sf(2 * table.loglik.diff().to_numpy()[[1, 3]], [2, 1]) * [1, 0.5]
    assert table.p_value.to_numpy()[[1, 3]] == pytest.approx(expected, rel=1e-6, abs=0)


def test_an_empty_cell_is_an_infinite_estimate():
    data = KIDNEY[(KIDNEY.disease != "GN") | (KIDNEY.female == 0)]
    with pytest.warns(ml.ReliabilityWarning, match="rising along GN:female,"):
        fit = ml.fit(ml.Model("disease ~ age + female", data, "multinomial"))
    assert list(fit.se.index[fit.se.isna()]) == ["GN:female"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("x ~ 1", {}, "holds fractions"),
        ("cbind(a, -b) ~ x", {}, "whole counts"),
        ("cbind(a, b, 0 * c) ~ x", {}, "Every count of 3 is 0"),
        ("I(0 * a) ~ x", {}, "1 categories"),
        ("a ~ x", {"family": FAMILIES[1]}, "one trial a row"),
        (MIXED, {"random_distribution": "beta"}, "neither beta"),
        (MIXED, {"dispersion": "~ x"}, "no dispersion"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, COUNTS, **{"family": "multinomial"} | options)


def test_the_command_line(capsys):
    assert main(["predict", "kidney", "disease ~ 1", "--family", "multinomial", "--json"]) == 0
    lines = json.loads(capsys.readouterr().out)["predictions"]
    shares = KIDNEY.disease.value_counts(normalize=True).to_dict()
    assert {line["category"]: line["estimate"] for line in lines[:4]} == pytest.approx(shares)
