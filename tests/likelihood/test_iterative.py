"""The iterative route for crossed designs, against the exact Cholesky factor."""

import numpy as np
import pandas as pd
import pytest

import marglik as ml
from marglik.likelihood import estimation, structure
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.numerics import iterative


def crossed(terms, family="gaussian", band=None, noise=1.0, rows=4000):
    """Unbalanced groups; with a ``band``, each level of a meets only so many neighbours in b."""
    rng = np.random.default_rng(5)
    sizes = np.exp(rng.normal(size=300))
    a, x = rng.choice(300, rows, p=sizes / sizes.sum()), rng.normal(size=rows)
    b = (a // 2 + rng.integers(band or 150, size=rows)) % 150
    b = rng.permutation(150)[b]
    eta = 0.3 * x + 0.6 * rng.normal(size=15)[b // 10]
    for codes in (a, b):
        eta += 0.6 * rng.normal(size=300)[codes] + 0.4 * rng.normal(size=300)[codes] * x * (
            noise == 1
        )
    y = eta + noise * rng.normal(size=rows) if family == "gaussian" else rng.poisson(np.exp(eta))
    frame = pd.DataFrame({"y": y, "x": 1e3 * x + 50, "a": a, "b": b, "c": b // 10})
    return ml.Model(f"y ~ x + {terms}", frame, family), frame


def factors(model, seed=0):
    """A function from row weights to the iterative factor, and the same for the exact one."""
    own, exact = (HLikelihood(model, solver=solver) for solver in ("iterative", "cholesky"))
    own.structure.iterative.seed = seed
    ones = np.ones(own.structure.size)
    return own, *(lambda w, h=h: h.structure.factor(0.7 * h.z, w, ones) for h in (own, exact))


@pytest.mark.parametrize(
    ("terms", "family", "method"),
    [
        ("(1 | a) + (1 | b)", "gaussian", "reml"),
        ("(1 | a) + (1 | b)", "poisson", "ml"),
        ("(x | a) + (x | b)", "gaussian", "ml"),
        ("(x || a) + (x || b) + (1 | c)", "gaussian", "reml"),
    ],
)
def test_a_fit_agrees_with_the_exact_one(terms, family, method):
    model, frame = crossed(terms, family)
    exact, found = (ml.fit(model, method, solver=solver) for solver in ("cholesky", "iterative"))
    assert exact.loglik_error == 0 < found.loglik_error < 0.1
    assert abs(found.loglik - exact.loglik) < 4 * found.loglik_error
    assert f"error of {found.loglik_error:.2g}" in repr(found)
    (values, errors), (truth, se) = found.parameters.to_numpy().T, exact.parameters.to_numpy().T
    assert (np.abs(values - truth) < 0.01 * se).all()
    np.testing.assert_allclose(errors, se, rtol=0.002)
    assert found.effective_df == pytest.approx(exact.effective_df, abs=0.2)
    unseen = frame[:300].assign(b=frame["b"][300:600].to_numpy(), c=lambda rows: rows["b"] // 10)
    np.testing.assert_allclose(found.predict(unseen)["se"], exact.predict(unseen)["se"], rtol=0.02)


def test_solves_are_exact_and_the_inverse_is_the_gradient_of_the_estimate():
    h, approximate, exact = factors(crossed("(x || a) + (x | b) + (1 | c)")[0])
    rng = np.random.default_rng(1)
    weights, change = rng.uniform(0.5, 2, (2, h.conditional.count))
    sides, factor = rng.normal(size=(21, h.structure.size)), approximate(weights)
    sides[3] = 0.0
    np.testing.assert_allclose(factor.solve(sides), exact(weights).solve(sides), atol=1e-8)
    slope = h.structure.spread(0.7 * h.z, factor.selected_inverse())[1] @ change
    above, below = (approximate(weights + s * change).log_determinant() for s in (1e-4, -1e-4))
    assert slope == pytest.approx((above - below) / 2e-4, rel=1e-7)


@pytest.mark.parametrize("band", [None, 6])
def test_the_reported_error_covers(band, monkeypatch):
    monkeypatch.setattr(iterative, "_MOST_OUTLIERS", 16)  # So that the band stays hard.
    model, ones = crossed("(1 | a) + (1 | b)", band=band)[0], np.ones(4000)
    truth = factors(model)[2](ones).log_determinant()
    found = [factors(model, 10 * seed)[1](ones) for seed in range(100)]
    scores = np.array([(each.log_determinant() - truth) / each.error for each in found])
    assert (np.abs(scores) < 1.96).mean() > 0.88
    assert 0.7 < scores.std() < 1.3
    assert abs(scores.mean()) < 0.35


def test_a_zero_variance_is_found_exactly():
    frame = crossed("(1 | a)")[1]
    frame["y"] -= frame.groupby("b")["y"].transform("mean")
    found = ml.fit(ml.Model("y ~ x + (1 | a) + (1 | b)", frame), solver="iterative")
    assert found.random_sd["b"].item() == 0
    assert found.loglik == pytest.approx(
        ml.fit(ml.Model("y ~ x + (1 | a)", frame)).loglik, abs=1e-6
    )


def test_the_default_goes_by_size_and_falls_back_where_iterations_do_badly(monkeypatch):
    model = crossed("(1 | a) + (1 | b)")[0]
    exact = ml.fit(model)
    assert exact.loglik_error == 0
    monkeypatch.setattr(structure, "_AFFORDABLE", 50)
    found = ml.fit(model)
    assert found.loglik_error > 0
    name = "sd b (Intercept)"
    assert found.profile(name).interval() == pytest.approx(exact.profile(name).interval(), rel=1e-3)
    with monkeypatch.context() as patch:
        patch.setattr(estimation, "_SMALL_ERROR", 1e-9)
        assert ml.fit(model).loglik == exact.loglik
    monkeypatch.setattr(iterative, "_MOST_LANCZOS_STEPS", 2)
    assert ml.fit(model).loglik == exact.loglik
    monkeypatch.setattr(structure, "MAX_CROSSED_EFFECTS", 60)
    with pytest.raises(ml.EstimationError, match="weakly linked"):
        ml.fit(model)
    with pytest.raises(ml.InputError, match="limit for an exact factor"):
        ml.fit(model, solver="cholesky")
