import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marglik as ml

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.normal(size=24),
        "x": np.arange(1, 25),
        "a": np.resize(["lo", "hi", "mid"], 24),
        "b": np.repeat(["u", "v"], 12),
        "Sepal.Length": RNG.uniform(1, 2, 24),
        "yield": RNG.normal(size=24),
        "on off": np.resize([True, False], 24),
    }
)


# The names are those that R's model.matrix gives.
@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("a * b", "(Intercept) alo amid bv alo:bv amid:bv"),
        ("0 + a + b", "ahi alo amid bv"),
        ("x + b - 1", "x bu bv"),
        ("b / x", "(Intercept) bv bu:x bv:x"),
        ("x:b + x", "(Intercept) x x:bv"),
        ("(x + b + yield)^2", "(Intercept) x bv yield x:bv x:yield bv:yield"),
        ("poly(x,2) + log(Sepal.Length)", "(Intercept) poly(x,2)1 poly(x,2)2 log(Sepal.Length)"),
        ("factor(x%%3)", "(Intercept) factor(x%%3)1 factor(x%%3)2"),
        (". - a - b - `on off`", "(Intercept) x Sepal.Length yield"),
        ("0", ""),
    ],
)
def test_columns_are_named_as_in_r(right, names):
    assert ml.Model(f"y ~ {right}", DATA).coef_names == tuple(names.split())


@pytest.mark.parametrize(
    ("term", "truth"),
    [
        ("I(x^2)", DATA.x**2),  # Not XOR, although x holds integers.
        ("I(-x^2 / 2)", -(DATA.x**2) / 2),
        ("I(2 * x %% 4)", 2 * (DATA.x % 4)),
        ("I((2 * x) %% 4)", (2 * DATA.x) % 4),
        ("I(1 + x / 14 %% 8 %% 4 * 3)", 1 + DATA.x / 2 * 3),
        ("log(Sepal.Length, 10)", np.log10(DATA["Sepal.Length"])),
        ("scale(yield)", (DATA["yield"] - DATA["yield"].mean()) / DATA["yield"].std()),
        ("I(x > 3 & a == 'lo')", (DATA.x > 3) & (DATA.a == "lo")),
        ("`on off`", DATA["on off"]),
        ("twice(x)", 2 * DATA.x),
    ],
)
def test_values(term, truth):
    model = ml.Model(f"y ~ {term}", DATA, functions={"twice": lambda x: 2 * x})
    np.testing.assert_allclose(model.design.matrix[:, 1], truth)


def test_polars_and_dicts_give_the_same_design():
    data = DATA.assign(x=DATA.x.where(DATA.x != 3))
    columns = {name: [None if pd.isna(v) else v for v in data[name]] for name in data}
    wanted = ml.Model("y ~ .", data).design
    for other in (columns, pl.DataFrame(columns)):
        design = ml.Model("y ~ .", other).design
        assert design.names == wanted.names
        np.testing.assert_array_equal(design.matrix, wanted.matrix)


def test_missing_rows_and_aliased_columns_are_dropped_and_named():
    data = DATA.assign(x=DATA.x.where(DATA.x > 2), twice=2.0 * DATA.x, unused=np.nan)
    model = ml.Model("y ~ x + twice", data)
    assert list(model.rows) == list(range(2, 24))
    assert model.coef_names == ("(Intercept)", "x")
    assert "x is missing in 2" in model.notes[0]
    assert "twice" in model.notes[1]
    proper = ml.Model("y ~ x + twice", data, priors=ml.Priors(ml.Normal(0, 1)))
    assert "twice" in proper.coef_names


def test_every_way_to_write_a_binary_response():
    y = np.resize([0, 1, 1], 24)
    for column in (y, y.astype(bool), np.where(y, "yes", "no"), y.astype(float)):
        model = ml.Model("y ~ x", DATA.assign(y=column), "binomial")
        np.testing.assert_array_equal(model.response.y, y)


@pytest.mark.parametrize(
    ("formula", "changes", "family", "message"),
    [
        ("y ~ X", {}, "gaussian", "Unknown column 'X'. Did you mean 'x'"),
        ("y ~ log(x - 1)", {}, "gaussian", "is -inf in row 1"),
        ("y ~ x", {"x": np.inf}, "gaussian", "x is inf in row 1"),
        ("y ~ x", {"x": np.nan}, "gaussian", "No usable row"),
        ("y ~ x", {"x": ["n/a", *map(str, range(23))]}, "gaussian", "the text 'n/a'"),
        ("y ~ b", {"b": np.resize(["Yes", "yes ", "no"], 24)}, "gaussian", "differ only in case"),
        ("y ~ b", {"b": "u"}, "gaussian", "only the level"),
        ("a ~ x", {}, "binomial", "3 level"),
        ("a ~ x", {}, "gaussian", "holds text"),
        ("x ~ y", {}, "binomial", "is 2 in row 2"),
        ("y ~ x", {}, "poisson", "whole numbers"),
        ("y ~ x", {}, "gamma", "positive values"),
        ("y ~ x", {}, "gausian", "Did you mean 'gaussian'"),
        ("y ~ y", {}, "gaussian", "both sides"),
        ("y x", {}, "gaussian", "response ~ terms"),
        ("y ~ " + "*".join(f"I(x + {i})" for i in range(40)), {}, "gaussian", "over 5,000 terms"),
    ],
)
def test_bad_input_names_its_cause(formula, changes, family, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, DATA.assign(**changes), family)


def test_neither_formulas_nor_column_names_run(tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    for formula in (f"y ~ {code}", f"y ~ I({code}.name)", f"y ~ {{{code}}}"):
        with pytest.raises(ml.InputError):
            ml.Model(formula, DATA)
    assert code in ml.Model("y ~ .", DATA.rename(columns={"x": code})).coef_names
    assert not (tmp_path / "ran").exists()


WORDS = [*"xab01.+-*/:^()`, '", "log(", "I(", "poly(", "offset(", "2", "==", "%in%", "TRUE"]


@given(st.lists(st.sampled_from(WORDS), max_size=8))
def test_any_formula_gives_a_finite_design_or_a_clear_error(words):
    try:
        model = ml.Model("y ~ " + "".join(words), DATA)
    except ml.InputError:
        return
    assert np.isfinite(model.design.matrix).all()
    assert model.design.matrix.shape == (24, len(model.coef_names))
