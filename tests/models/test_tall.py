"""Very many rows are read in place and on threads; that changes no answer."""

import copy
import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.models import design
from marglik.numerics import tall
from marglik.numerics.threads import Team, shared
from marglik.samplers.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::marglik.ReliabilityWarning")


def simulated(rows, columns=8):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    formula, groups = " + ".join(frame), rng.integers(rows // 50, size=rows)
    eta = 0.4 * frame["x0"] - 0.3 + 0.5 * rng.normal(size=rows)[groups]
    return formula, frame.assign(
        x1=1e8 + 30 * frame["x1"],
        g=groups,
        y=rng.random(rows) < stats.norm.cdf(eta),
        hits=rng.binomial(3, stats.norm.cdf(eta)),
        count=rng.poisson(np.exp(eta)),
        w=rng.integers(1, 4, rows),
    )


@pytest.fixture
def be_tall(monkeypatch):
    monkeypatch.setattr(design, "_MANY_CELLS", 0)
    return lambda: monkeypatch.setattr(tall, "MANY_ROWS", 100)


@settings(max_examples=25)
@given(st.integers(1, 3000), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_a_tall_matrix_acts_as_its_array(rows, columns, centred, seed):
    rng = np.random.default_rng(seed)
    stored, transform = rng.normal(size=(rows, 150)), rng.normal(size=(150, columns))
    lazy, array = (
        tall.Tall.of(stored, transform, stored[0] if centred else None),
        stored @ transform,
    )
    short, long, some = rng.normal(size=columns), rng.normal(size=(2, rows)), [0, rows - 1]
    for use in (
        lambda m: m @ short,
        lambda m: long @ m,
        lambda m: short @ m.T,
        lambda m: m.T.dot(long[0]),
        lambda m: m.T @ long.T,
        lambda m: m[some],
        lambda m: m[-1],
        lambda m: m[0, [0]],
        lambda m: m[some, 0],
        lambda m: m.T[0, -1],
        lambda m: m[:, 0],
        lambda m: m.T[:, 1:],
        lambda m: m[some, [0, 0]],
        lambda m: list(m.T),
        lambda m: (m - short).sum(axis=0) + m.mean(),
    ):
        np.testing.assert_allclose(use(lazy), use(array), atol=1e-8, strict=True)


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("y", "binomial", "probit"),
        ("cbind(hits, 3 - hits)", "binomial", "probit"),
        ("count", "negative_binomial", None),
    ],
)
def test_the_density_and_gradient_are_those_of_the_packed_rows(response, family, link, be_tall):
    terms, frame = simulated(20_011)
    frame["x1"] -= 1e8
    points = np.random.default_rng(0).normal(0, 0.02, (50, 8 + (family != "binomial")))

    def evaluated():
        model = ml.Model(f"{response} ~ {terms} + offset(w / 9)", frame, family, link, weights="w")
        target = Target.posterior(model.pinned({3: 0.1}))
        return (
            target.likelihood.is_tall,
            target.log_density(points),
            target.with_gradient(points)[1],
        )

    packed, _, in_place = evaluated(), be_tall(), evaluated()
    assert (packed[0], in_place[0]) == (False, True)
    np.testing.assert_allclose(in_place[1], packed[1], rtol=1e-11)
    np.testing.assert_allclose(in_place[2], packed[2], rtol=1e-9)


@pytest.mark.parametrize("method", ["independence", "hamiltonian"])
def test_draws_do_not_depend_on_the_threads(method, be_tall):
    model = ml.Model("y ~ x0 + x2", simulated(20_011)[1], "binomial", "probit")
    fitted = ml.fit(model)
    be_tall()
    one, three = (ml.sample(model, 200, 2, method=method, seed=1, workers=n) for n in (1, 3))
    assert one.identical(three)
    coef = one["posterior"]["coef"].to_numpy().reshape(-1, 3)
    assert (np.abs(coef.mean(axis=0) - fitted.coef) < 0.3 * fitted.se).all()
    np.testing.assert_allclose(coef.std(axis=0), fitted.se, rtol=0.2)


@pytest.mark.parametrize(("response", "method"), [("y", "ml"), ("y", "reml"), ("count", "reml")])
def test_a_fit_is_the_same_without_the_whitened_copy(response, method, be_tall):
    terms, frame = simulated(20_011)

    def fitted():
        family = ("binomial", "probit") if response == "y" else ()
        return ml.fit(ml.Model(f"{response} ~ {terms} + (1 | g)", frame, *family), method)

    stored, _, lazy = fitted(), be_tall(), fitted()
    assert isinstance(lazy.estimate.h.x, tall.Tall)
    assert lazy.loglik == pytest.approx(stored.loglik, abs=1e-6)
    assert (np.abs(lazy.coef - stored.coef) < 1e-4 * stored.se).all()
    np.testing.assert_allclose(lazy.se, stored.se, rtol=1e-5)
    np.testing.assert_allclose(lazy.predict(frame[:5]), stored.predict(frame[:5]), atol=1e-5)


def test_a_model_keeps_its_data_when_the_frame_changes(be_tall):
    be_tall()
    terms, frame = simulated(500)
    model = ml.Model(f"y ~ {terms}", frame, "binomial", "probit")
    before = frame[["x0", "x2"]].to_numpy().copy()
    frame.loc[:, "x0"] = 0.0
    frame.iloc[3, 2] = 9.0
    for kept in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        np.testing.assert_array_equal(kept.coding.columns["x0"], before[:, 0])
        np.testing.assert_array_equal(kept.design.matrix[:, [1, 3]], before)


@pytest.mark.parametrize("grouped", [False, True])
def test_memory_is_within_three_designs(grouped, be_tall, monkeypatch):
    def run(terms, frame):
        model = ml.Model(f"y ~ {terms}" + " + (1 | g)" * grouped, frame, "binomial", "probit")
        return ml.fit(model).se if grouped else ml.bayes_factor(model, "x5 = 0", seed=1, workers=1)

    be_tall()
    monkeypatch.setattr(tall, "_BLOCK_CELLS", 1)
    run(*simulated(1000, 19))
    terms, frame = simulated(100_000, 19)
    tracemalloc.start()
    run(terms, frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    is_lent = int(pd.__version__.split(".")[0]) >= 3  # Then the frame is one of the three.
    assert peak < (3 - is_lent) * 8 * 20 * len(frame)


def test_tasks_on_a_busy_team_share_without_waiting_or_adding_threads():
    seen = set()

    def part(number):
        seen.add(threading.get_ident())
        return 1 / number

    with (team := Team(2)).led():
        sums = team.map(lambda _: sum(shared(part, range(1, 500))), range(6), timeout=30)
        assert list(sums) == [sum(1 / n for n in range(1, 500))] * 6
        assert len(seen) <= 2
        with pytest.raises(ZeroDivisionError):
            shared(part, range(-9, 9))
