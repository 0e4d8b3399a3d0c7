"""Random-effect terms in formulas, their groups, and the dispersion formula."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marglik as ml

ROWS = np.arange(24)
DATA = pd.DataFrame({"y": np.sin(ROWS), "x": np.cos(ROWS), "a": ROWS % 2, "b": ROWS % 3})
DATA = DATA.assign(c=ROWS // 12, f=np.array(["p", "q", "r", "q"])[ROWS % 4], k=ROWS % 5, row=ROWS)
ONE = "(Intercept)"


def terms(model):
    return [(term.grouping.name, len(term.grouping), *term.names) for term in model.random]


@pytest.mark.parametrize(
    ("right", "fixed", "random"),
    [
        ("x", (ONE, "x"), []),
        ("(1|a)", (ONE,), [("a", 2, ONE)]),
        ("(1|a) + x - 1", ("x",), [("a", 2, ONE)]),
        ("0 + (x | a)", (), [("a", 2, ONE, "x")]),
        ("-1 + x + (-1 + x | a)", ("x",), [("a", 2, "x")]),
        ("(x || a)", (ONE,), [("a", 2, ONE), ("a", 2, "x")]),
        ("(1|a) + (0 + x|a)", (ONE,), [("a", 2, ONE), ("a", 2, "x")]),
        ("(1 | a/b)", (ONE,), [("b:a", 6, ONE), ("a", 2, ONE)]),
        ("(1|a/b/c) + (1|a)", (ONE,), [("c:b:a", 12, ONE), ("b:a", 6, ONE), ("a", 2, ONE)]),
        ("(1 | a:b)", (ONE,), [("a:b", 6, ONE)]),
        (
            "(1|a) + (0 + f | factor(b))",
            (ONE,),
            [("factor(b)", 3, "fp", "fq", "fr"), ("a", 2, ONE)],
        ),
        ("(1 | I(x > 0))", (ONE,), [("I(x > 0)", 2, ONE)]),
    ],
)
def test_terms(right, fixed, random):
    model = ml.Model(f"y ~ {right}", DATA)
    assert (model.coef_names, terms(model), model.dispersion) == (fixed, random, None)


def test_a_dot_leaves_out_the_grouping_factors():
    assert ml.Model("y ~ . + (1|a)", DATA[["y", "x", "a"]]).coef_names == (ONE, "x")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 1 | a", {}, "brackets"),
        ("y ~ x * (1|a)", {}, r"with \+"),
        ("y ~ x - (1|a)", {}, r"with \+"),
        ("y ~ (1|a|b)", {}, r"terms \| group"),
        ("y ~ (|a)", {}, r"terms \| group"),
        ("y ~ (a|1)", {}, r"terms \| group"),
        ("y ~ (1|a", {}, "brackets"),
        ("y ~ (0|a)", {}, "no effect"),
        ("y ~ (1|aa)", {}, "Did you mean 'a'"),
        ("y ~ (y|a)", {}, "both sides"),
        ("y ~ (1|a) + (x|a)", {}, "cannot be told apart"),
        ("y ~ (offset(x)|a)", {}, "offset"),
        ("y ~ (1|row)", {}, "every row"),
        ("y ~ (1|I(x > 5))", {}, "one level"),
        ("y ~ (factor(row)|a) + (factor(row)|b)", {}, "limit is 40"),
        ("y ~ (1|a)", {"random_distribution": "gamma"}, "log link"),
        ("y ~ (1|a)", {"random_distribution": "gama"}, "Did you mean"),
        ("y ~ (1|a)", {"random_distribution": {"b": "normal"}}, "grouping factor"),
        ("k ~ (x|a)", {"family": "poisson", "random_distribution": "gamma"}, r"\(1 \| a\)"),
        ("k ~ x", {"family": "poisson", "random_distribution": "gamma"}, "needs a random"),
        ("k ~ x", {"family": "poisson", "dispersion": "~ x"}, "no dispersion"),
        ("k ~ x", {"family": "quasipoisson"}, "overdispersion"),
        ("a ~ x", {"family": "betabinomial"}, "one trial"),
        ("y ~ x", {"dispersion": "y ~ x"}, "must be"),
        ("y ~ x", {"dispersion": "~ y"}, "both sides"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, DATA, **options)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.sampled_from(
        [st.text("a:A 1", max_size=2), st.integers(2**62, 2**62 + 3), st.integers(-3, 3)]
    ).flatmap(lambda value: st.lists(st.tuples(value, value), min_size=2, max_size=12, unique=True))
)
def test_groups_are_keyed_by_value(cells):
    data = pd.DataFrame(cells * 2, columns=["a", "b"]).assign(y=np.arange(2.0 * len(cells)))
    grouping = ml.Model("y ~ (1 | a:factor(b))", data).random[0].grouping
    assert grouping.labels.is_unique
    assert [tuple(key[code] for key in grouping.keys) for code in grouping.codes] == cells * 2


def test_labels_that_would_join_alike_stay_apart():
    data = {"a": ["x:y", "x"] * 2, "b": ["z", "y:z"] * 2, "y": [1.0, 2, 3, 5]}
    labels = ml.Model("y ~ (1 | a:b)", data).random[0].grouping.labels
    assert list(labels) == ["'x':'y:z'", "'x:y':'z'"]


@pytest.mark.parametrize(
    "column",
    [
        pd.to_datetime("2020-01-01") + pd.to_timedelta(ROWS % 3, "D"),
        pd.to_datetime("2020-01-01", utc=True) + pd.to_timedelta(ROWS % 3, "D"),
        pd.Categorical.from_codes(ROWS % 3 * 2, list("edcba")),
        pd.array(ROWS % 3, "Int64"),
        np.array(["1.1", "1.10", "1.2"])[ROWS % 3],
        np.array([-100, 0, 100], np.int8)[ROWS % 3],
        ROWS % 3 / 4,
    ],
)
def test_any_column_can_group(column):
    grouping = ml.Model("y ~ (1 | g)", DATA.assign(g=column)).random[0].grouping
    assert list(grouping.codes) == list(ROWS % 3)


def test_polars():
    frame = pl.DataFrame({name: DATA[name].tolist() for name in DATA})
    assert terms(ml.Model("y ~ (x | f)", frame)) == [("f", 3, ONE, "x")]


@pytest.mark.parametrize("kind", [pl.Int64, pl.UInt64])
def test_long_identifiers_with_a_gap_stay_apart(kind):
    labels = [None, *(2**60 + ROWS[1:] % 3).tolist()]
    frame = pl.DataFrame({"y": DATA["y"].to_numpy(), "g": pl.Series(labels, dtype=kind)})
    assert list(ml.Model("y ~ (1 | g)", frame).random[0].grouping.codes) == list(ROWS[1:] % 3)
    with pytest.raises(ml.InputError, match="round neighbouring labels"):
        ml.Model("y ~ (1 | g)", DATA.assign(g=2.0**54 + ROWS % 7))


@pytest.mark.parametrize(
    "slip",
    [
        "Site é ",
        "site é",
        "Site\xa0é",
        "Site e\u0301",
        "Site é.",
        "Site é\u200b",
        "\x1b[1mSite é\x1b[0m",
    ],
)
def test_labels_that_look_alike_are_named(slip):
    data = DATA.assign(g=np.array(["Site é", "other", slip])[ROWS % 3])
    model = ml.Model("y ~ (1 | g)", data)
    assert len(model.random[0].grouping) == 3
    assert repr(slip) in model.notes[0]
    assert not ml.Model("y ~ (1 | factor(g))", data).notes
    with pytest.raises(ml.InputError, match="differ only in"):
        ml.Model("y ~ g", data)


def test_rows_are_dropped_once_for_all_parts_and_aliased_columns_named():
    data = DATA.assign(f=DATA["f"].where(ROWS != 0), k=DATA["k"].where(ROWS != 1))
    model = ml.Model("y ~ (x + I(2 * x) | f)", data, dispersion="~ k + I(k - 1)")
    assert list(model.rows) == list(ROWS[2:])
    assert (model.dispersion.names, terms(model)) == ((ONE, "k"), [("f", 3, ONE, "x")])
    for part in ("f is missing in 1", "k is missing in 1", "I(2 * x)", "I(k - 1)"):
        assert part in " ".join(model.notes)
