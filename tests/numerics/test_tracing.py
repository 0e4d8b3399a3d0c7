"""Traced code against the same code run by NumPy, and its derivatives against differences."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special, stats

import marglik as ml
from marglik.models.families import FAMILIES
from marglik.models.traced_family import family_log_density
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.sparse_symmetric import Symmetric, SymmetricFactor
from marglik.numerics.tracing.functions import point

RNG = np.random.default_rng(3)
M, GROUPS = RNG.normal(size=(4, 6)), RNG.integers(6, size=700)
DOSE = np.array([0.0, 0.0, 0.5, 2.0])
UNARY = [
    *(np.exp, np.log, np.log1p, np.expm1, np.sqrt, np.abs, np.sin, np.cos, np.tan, np.tanh),
    *(np.sinh, np.cosh, np.arctan, np.arctanh, np.log2, np.log10, np.square, np.reciprocal),
    *(special.expit, special.log_expit, special.logit, special.ndtr, special.log_ndtr),
    *(special.erf, special.gammaln, special.digamma),
]


def looped(x):
    total = 0.0
    for t in range(1, 6):
        for _ in range(3):
            total += (x[t] - x[0] * x[t - 1]) ** 2
    return total / x[5] - np.log(x[0])


EXPRESSIONS = {f.__name__: lambda x, f=f: (f(x[:3] * x[3:]) * M[0, :3]).sum() for f in UNARY} | {
    "powers": lambda x: (x[:3] ** x[3:] + x[:3] ** 2.5 + x[3:] ** -2 + 2.0 ** x[:3]).sum(),
    "dense product": lambda x: np.sin(M @ x - 1).sum() + np.cos(x[:4] @ M / 3).sum(),
    "sparse product": lambda x: (x**2 * (sparse.eye_array(6, k=1, format="csr") @ x)).sum(),
    "product with a function": lambda x: np.sin(M @ np.exp(x)).sum(),
    "product of parameters": lambda x: np.sin(x.reshape(2, 3) @ x.reshape(3, 2)).sum(),
    "quadratic form": lambda x: x @ (M.T @ M) @ x / x[0] ** 2,
    "axes": lambda x: np.log(np.exp(x.reshape(2, 3)).sum(axis=1)).mean(),
    "softmax": lambda x: np.logaddexp.reduce(x.reshape(3, 2).T, axis=1).sum(),
    "joins": lambda x: np.exp(np.concatenate([[1.0], x[:2] ** 2, x[3:]]) * x).sum(),
    "stack": lambda x: np.sin(np.stack([x[0] * x[1], 2.0, x[2]]) @ M[:3]).sum(),
    "steps": lambda x: (np.diff(x, 2) ** 4).sum() + np.exp(np.cumsum(x) / 3).sum(),
    "many rows": lambda x: ml.logpdf.poisson(GROUPS, x[0] * x[GROUPS] + x[1]).sum() / 100,
    "branch not taken": lambda x: np.where(x > 9, np.log(-x), np.maximum(x, 0.5) ** 3).sum(),
    "clips": lambda x: (np.clip(x, 0.5, None) ** 3 * np.clip(x, None, 0.75) + x.clip(0.5)).sum(),
    "zero dose": lambda x: (x[2] / (1 + (DOSE / x[0]) ** x[1])).sum(),
    "log of zero dose": lambda x: special.expit(x[1] * (np.log(DOSE) - x[0])).sum(),
    "loop": looped,
    "student": lambda x: ml.logpdf.student_t(x[:3], 5 * x[3], x[4], x[5]).sum(),
}


def differences(function, x, step=1e-5):
    return np.array(
        [(function(x + d) - function(x - d)) / (2 * step) for d in step * np.eye(len(x))]
    )


def assert_derivatives(joint, x, plain, tolerance=1e-6):
    def close(found, truth):
        assert found == pytest.approx(truth, abs=tolerance * (1 + np.abs(truth).max()))

    def hessian(x):
        return joint.bend(x, np.eye(len(x)))

    close(joint.log_density(x[None])[0], plain(x))
    close(joint.slopes(x[None])[1][0], differences(plain, x))
    close(hessian(x), differences(lambda x: joint.slopes(x[None])[1][0], x))
    chosen = np.arange(1, len(x))
    block = joint.block(chosen)
    stored = block.entries(x)[2][block.layout.slots]
    expected = np.zeros((len(chosen),) * 2)
    expected[block.links] = expected[block.links[::-1]] = stored
    close(expected, -hessian(x)[1:, 1:])
    weights = np.cos(np.arange(block.layout.pattern.entries))
    close(block.entry_slope(x, weights), differences(lambda x: block.entries(x)[2] @ weights, x))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_three_derivatives(name):
    function, x = EXPRESSIONS[name], np.array([0.8, 0.35, 0.6, 0.9, 0.7, 0.45])
    with np.errstate(all="ignore"):
        assert_derivatives(TracedJoint(function(point(6)), 6), x, function)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 99), st.integers(0, 99)), max_size=8))
def test_any_composition_has_the_derivatives_of_its_values(steps):
    operations = [
        *(np.add, np.multiply, np.logaddexp),
        lambda a, b: np.sin(a) - b[::-1] / 2,
        lambda a, b: a / (2 + np.tanh(b.sum())),
        lambda a, b: M[:3, :3] @ np.cos(a) + b[0],
    ]

    def function(x):
        made = [x[:3], x[1:4], x[4] + np.arange(3.0)]
        for operation, a, b in steps:
            made.append(np.tanh(operations[operation](made[a % len(made)], made[b % len(made)])))
        return (made[-1] * made[-2]).sum()

    assert_derivatives(TracedJoint(function(point(5)), 5), np.linspace(-0.9, 0.7, 5), function)


@pytest.mark.parametrize("name", ["binomial", "negative_binomial", "gamma"])
def test_a_family_keeps_its_density_with_effects_in_the_dispersion(name):
    family = next(f for f in FAMILIES if f.name == name)
    y = np.array([1.0, 0, 1] if name == "binomial" else [3.0, 1, 8])
    response = ml.Model("y ~ 1", {"y": y}, name).response

    def plain(x):
        mean, shape = np.exp(x[:3]), np.exp(x[3:])
        return {
            "binomial": lambda: stats.bernoulli.logpmf(y, mean / (1 + mean)),
            "negative_binomial": lambda: stats.nbinom.logpmf(y, shape, shape / (shape + mean)),
            "gamma": lambda: stats.gamma.logpdf(y, shape, scale=mean / shape),
        }[name]().sum()

    x = point(6)
    joint = TracedJoint(family_log_density(family, response, x[:3], x[3:]), 6)
    assert_derivatives(joint, np.linspace(0.2, 1.3, 6), plain, 1e-5)


def test_log_densities_are_scipys():
    x, k, p = np.array([0.2, 0.7]), np.array([0, 3]), ml.logpdf
    assert p.normal(x, 1, 2) == pytest.approx(stats.norm.logpdf(x, 1, 2))
    assert p.student_t(x, 3, 1, 2) == pytest.approx(stats.t.logpdf(x, 3, 1, 2))
    assert p.gamma(x, 3, 2) == pytest.approx(stats.gamma.logpdf(x, 3, scale=0.5))
    assert p.beta(x, 3, 2) == pytest.approx(stats.beta.logpdf(x, 3, 2))
    assert p.poisson(k, x) == pytest.approx(stats.poisson.logpmf(k, np.exp(x)))
    assert p.binomial(k, 5, x) == pytest.approx(stats.binom.logpmf(k, 5, special.expit(x)))


def test_a_sparse_field_has_the_dense_normal_density_and_its_gradient():
    ring = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
    field = ml.logpdf.Precision([np.eye(5), ring])

    def plain(x):
        covariance = np.linalg.inv(np.exp(x[0]) * np.eye(5) - x[1] * ring)
        return stats.multivariate_normal.logpdf(x[2:], cov=covariance)

    x, at = point(7), np.linspace(0.5, -0.4, 7)
    values, slopes = TracedJoint(field.logpdf(x[2:], [np.exp(x[0]), -x[1]]), 7).slopes(at[None])
    assert values[0] == pytest.approx(plain(at))
    assert slopes[0] == pytest.approx(differences(plain, at), abs=1e-7)


@pytest.mark.parametrize(("size", "density"), [(1, 1), (40, 0), (150, 0.01), (90, 0.3)])
def test_a_factor_of_any_pattern_agrees_with_dense_algebra(size, density):
    rng = np.random.default_rng(size)
    part = sparse.random_array((size, size), density=density, rng=rng).toarray()
    matrix = part + part.T + np.diag(1 + (part + part.T).sum(axis=0))
    rows, columns = np.nonzero(np.tril(matrix))
    layout = Symmetric(size, rows, columns)
    values = np.zeros(layout.pattern.entries)
    values[layout.slots] = matrix[rows, columns]
    factor, inverse, identity = SymmetricFactor(layout, values), np.linalg.inv(matrix), np.eye(size)
    roots = factor.correlate(identity)
    assert factor.log_determinant() == pytest.approx(np.linalg.slogdet(matrix)[1])
    assert np.allclose(factor.solve(identity), inverse)
    assert np.allclose(roots.T @ roots, inverse)
    assert np.allclose(factor.standardise(roots), identity)
    assert np.allclose(factor.pull_back(identity), roots.T)
    forms = rng.normal(size=(30, size)) * (
        rng.random((30, size)) < np.linspace(0, 1, 30)[:, None] ** 4
    )
    assert np.allclose(
        factor.variances(sparse.csr_array(forms)), ((forms @ inverse) * forms).sum(1)
    )


def test_a_shuffled_chain_is_factored_with_no_fill():
    order = np.random.default_rng(1).permutation(5000)
    assert Symmetric(5000, order[1:], order[:-1]).pattern.entries < 2.1 * 5000


def stored(x):
    out = np.zeros(2)
    out[0] = x[0]
    return out.sum()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: math.exp(x[0]), "NumPy"),
        (stored, "np.stack"),
        (lambda x: x[0] if x[0] > 0 else 0.0, "np.where"),
        (lambda x: np.sort(x).sum(), "sort cannot be differentiated"),
        (lambda x: stats.norm.logpdf(x).sum(), "marglik.logpdf"),
        (lambda x: np.exp(np.array([x[0], x[1]])).sum(), "np.stack"),
        (lambda x: np.log(np.exp(x).sum()), "sum of terms"),
        (lambda x: x**2, "return its sum"),
        (lambda x: np.exp(x, out=np.zeros(150)).sum(), "out="),
        (lambda x: None, "return statement"),
    ],
)
def test_code_that_cannot_be_traced_is_refused_with_the_mend(function, advice):
    with pytest.raises(ml.InputError, match=advice):
        ml.LatentModel(function, {"x": ml.Parameter(shape=150)}).joint  # noqa: B018
