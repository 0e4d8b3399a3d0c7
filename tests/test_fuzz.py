"""Any text gives a formula, hypothesis or prior, or else an ``InputError``; none runs as code."""

import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marglik as ml
from marglik.bayesfactor import hypotheses
from marglik.bayesfactor.statements import solved
from marglik.interface.options import parse_prior

RNG = np.random.default_rng(1)
DATA = {name: RNG.uniform(1, 2, 24) for name in ("y", "x", "z", "a b")}
DATA |= {"f": list("abc") * 8, "g": np.arange(24) // 4, "ok": np.arange(24) % 2 == 0}
MODEL = ml.Model("y ~ x * f + `a b` + log(z) + (x | g)", DATA)

NAMES = ["x", "z", "f", "g", "ok", "y", "`a b`", "fb", "x:f", "a", "pi", "TRUE", ".", "é", "w0"]
NUMBERS = ["0", "1", "2", "3", "0.5", "-1", "1e400", "99999999999", "2L", "00", "٣", '"a"', "''"]
CALLS = "I log poly bs cr scale center factor relevel ifelse pmin c cbind offset mean sd min"
CALLS = [*CALLS.split(), "as.numeric", "ar1", "Surv", "strata", "var", "abs", "exp", "eval", ""]
SIGNS = [*"+-*/:^|,<>=~&!;", "||", "**", "%%", "%in%", "==", " and ", " not ", ",df=", ",knots="]
DEBRIS = [*"()[]{}`'\"\\#\n\0 @$?", "lambda:", "__import__", ".__class__", "_state=", "%", "²"]

ATOMS = st.sampled_from(NAMES) | st.sampled_from(NUMBERS)
PHRASES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(SIGNS), inner)
        | st.builds("{}({})".format, st.sampled_from(CALLS), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(CALLS), inner, inner)
    ),
    max_leaves=6,
)
JUMBLES = st.lists(ATOMS | PHRASES | st.sampled_from(SIGNS + DEBRIS), max_size=6).map("".join)
TEXTS = PHRASES | JUMBLES | st.text(max_size=12)
FUZZ = settings(max_examples=500, deadline=None, derandomize=True)


@FUZZ
@given(st.sampled_from(["y ~ {}", "y ~ x + ({} | g)", "y ~ (1 | {})", "{} ~ x", "{}"]), TEXTS)
def test_any_formula_gives_a_finite_design_or_a_clear_error(frame, text):
    with suppress(ml.InputError):
        assert np.isfinite(ml.Model(frame.format(text), DATA).design.matrix).all()


OTHER_FORMULAS = [
    lambda text: ml.Model("y ~ x + (1 | g)", DATA, dispersion=f"~ {text}"),
    lambda text: ml.Model("y ~ x + (1 | g)", DATA, random_dispersion=f"~ {text}"),
    lambda text: ml.Model("y ~ x", DATA, residual_correlation=f"ar1({text})"),
    lambda text: ml.Model(f"Surv(y, ok) ~ x + {text}", DATA, "cox"),
    lambda text: ml.Model(f"{text} ~ x", DATA, "cox"),
    lambda text: ml.Model(f"{text} ~ x", DATA, "multinomial"),
    lambda text: ml.NonlinearModel(f"y ~ a * {text}", DATA, {"a": 1}),
    lambda text: ml.NonlinearModel("y ~ a * x", DATA, {"a": 1}, text),
]


@FUZZ
@given(st.sampled_from(OTHER_FORMULAS), TEXTS)
def test_any_other_formula_gives_a_model_or_a_clear_error(build, text):
    with suppress(ml.InputError):
        assert len(build(text).rows) == 24


@FUZZ
@given(st.sampled_from(["{} = 0", "x < {}", "not {} > z", "{}"]), TEXTS)
def test_any_hypothesis_gives_finite_constraints_or_a_clear_error(frame, text):
    with suppress(ml.InputError):
        both = [hypotheses.read(MODEL, own) for own in (frame.format(text), None)]
        hypotheses.named_effects(MODEL, both[0].absent + both[0].present)
        assert np.isfinite(solved(both, differ_otherwise=True)[2]).all()


@FUZZ
@given(st.sampled_from(["Normal({})", "LKJ({})", "MultivariateNormal([{}], 1)", "{}"]), TEXTS)
def test_any_prior_is_one_of_ours_or_a_clear_error(frame, text):
    with suppress(ml.InputError):
        assert type(parse_prior(frame.format(text))).__module__.startswith("marglik.")


@pytest.mark.parametrize(
    "code",
    [
        "__import__('sys').modules.setdefault('was_run', 1)",
        "eval(\"__import__('sys').modules.setdefault('was_run', 1)\")",
        "(lambda: __import__('sys').modules.setdefault('was_run', 1))()",
        "[__import__('sys').modules.setdefault('was_run', 1) for i in x]",
        "f\"{__import__('sys').modules.setdefault('was_run', 1)}\"",
        "x.__class__",
    ],
)
def test_python_is_refused_unrun(code):
    for frame in ("y ~ {}", "y ~ I({})", "y ~ {{{}}}", "y ~ (1 | {})", "y ~ bs(x, knots={})"):
        with pytest.raises(ml.InputError):
            ml.Model(frame.format(code), DATA)
    with pytest.raises(ml.InputError):
        ml.Model("y ~ x", DATA, dispersion=f"~ {code}")
    with pytest.raises(ml.InputError):
        ml.bayes_factor(MODEL, f"x = {code}")
    with pytest.raises(ml.InputError):
        parse_prior(f"Normal({code})")
    assert "was_run" not in sys.modules
