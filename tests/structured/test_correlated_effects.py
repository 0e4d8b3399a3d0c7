"""AR(1), CAR and known matrices, against reference fits and dense algebra."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import marglik as ml
from marglik.interface.cli import main
from tests import mixed

CASES = {case["id"]: case for case in json.loads((mixed.DATA / "structured.json").read_text())}
OVARY = "follicles ~ sin_t + cos_t"
KINDS = {
    "latent": {"formula": "y ~ x + ar1(t | g)"},
    "residual": {"formula": "y ~ x", "residual_correlation": "ar1(t | g)"},
}


def reference_fit(name, method=None):
    case = CASES[name]
    options = {"residual_correlation": "ar1(visit | mare)"} if "residual" in name else {}
    if "neighbours" in case:
        options = {"random_distribution": "car", "neighbours": mixed.table(case["neighbours"])}
    model = ml.Model(case["formula"], mixed.table(case["data"]), case["family"], **options)
    return ml.fit(model, method)


def assert_matches(fit, expected, within):
    se = pd.Series(expected["fixed_se"])
    assert fit.loglik == pytest.approx(expected["loglik"], abs=within["loglik_abs"])
    assert ((fit.coef - pd.Series(expected["fixed"])).abs() < within["fixed_abs_in_se"] * se).all()
    assert fit.se.to_dict() == pytest.approx(se.to_dict(), rel=within["fixed_se_rel"])
    for group, sds in expected["random_sd"].items():
        assert fit.random_sd[group].to_dict() == pytest.approx(sds, rel=within["sd_rel"])
    rho = expected.get("ar1_rho", expected.get("car_rho"))
    assert fit.structure.item() == pytest.approx(rho, abs=within["corr_abs"])
    if "sigma" in expected:
        assert fit.sigma == pytest.approx(expected["sigma"], rel=within["sd_rel"])
    for mode in expected.get("conditional_modes", ()):
        row = fit.effect_intervals(mode["group"]).loc[int(mode["level"]), mode["term"]]
        found, allowed = row[["estimate", "conditional_sd"]], within["mode_abs_in_sd"] * mode["sd"]
        assert found.tolist() == pytest.approx([mode["mode"], mode["sd"]], abs=allowed)


@pytest.mark.parametrize("name", CASES)
def test_reference_fits(name):
    assert_matches(reference_fit(name), CASES[name]["expected"], CASES[name]["tolerance"])


def test_reference_car_by_reml():
    case = CASES["lip_cancer_car"]
    assert_matches(
        reference_fit("lip_cancer_car", "reml"), case["other_fits"][0], case["tolerance"]
    )


def series_data(seed, whole=True, rho=0.7, groups=6, rows=14):
    """Series with gaps, in shuffled rows."""
    rng = np.random.default_rng(seed)
    gaps = (
        rng.choice([1, 1, 2, 3], (groups, rows)) if whole else rng.uniform(0.2, 2, (groups, rows))
    )
    data = pd.DataFrame(
        {"g": np.repeat(list("abcdefgh"[:groups]), rows), "t": gaps.cumsum(1).ravel()}
    )
    data["x"] = rng.normal(size=len(data))
    covariance = 4 * serial(data, data, rho) + np.eye(len(data))
    data["y"] = rng.multivariate_normal(1 + data.x, covariance)
    return data.sample(frac=1, random_state=seed)


def serial(one, other, rho):
    apart = np.abs(np.subtract.outer(one.t.to_numpy(), other.t.to_numpy()))
    return np.equal.outer(one.g.to_numpy(), other.g.to_numpy()) * rho**apart


def covariances(fit, data, new):
    """That of the data; of new responses with them; and of one new response."""
    rho, noise = fit.structure.item(), fit.sigma**2
    own, noise = (fit.random_sd["g"].item() ** 2, noise) if fit.random_sd else (noise, 0.0)
    return (
        own * serial(data, data, rho) + noise * np.eye(len(data)),
        own * serial(new, data, rho),
        own + noise,
    )


def restricted(y, x, covariance):
    information = x.T @ np.linalg.solve(covariance, x)
    coef = np.linalg.solve(information, x.T @ np.linalg.solve(covariance, y))
    volume = np.linalg.slogdet(information / (2 * np.pi))[1]
    return stats.multivariate_normal(x @ coef, covariance).logpdf(y) - volume / 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("whole", "rho"), [(True, 0.7), (True, -0.7), (False, 0.7)])
def test_gaps_and_forecasts_against_dense_algebra(kind, whole, rho):
    data = series_data(3, whole, rho)
    fit = ml.fit(ml.Model(data=data, **KINDS[kind]))
    first = data[data.g == "a"].t.sort_values().to_numpy()
    inside = first[np.diff(first).argmax()] + (1 if whole else 0.3)
    times = [first[0] - 2, inside, first[-1] + 1, first[-1] + 2, 4]
    new = pd.DataFrame({"g": [*"aaaaz"], "t": times, "x": [0.0, 1, 2, -1, 0]})
    whole_, across, one = covariances(fit, data, new)
    x, z = (np.column_stack([np.ones(len(d)), d.x]) for d in (data, new))
    assert np.sign(fit.structure.item()) == np.sign(rho)
    assert fit.loglik == pytest.approx(restricted(data.y, x, whole_), abs=1e-7)
    weights = np.linalg.solve(whole_, across.T).T
    mean, rest = z @ fit.coef + weights @ (data.y - x @ fit.coef), z - weights @ x
    variance = one - (weights * across).sum(1) + (rest @ fit.covariance.to_numpy() * rest).sum(1)
    options = {"interval": "prediction", "uncertainty": ["fixed", "random"], "new_groups": True}
    found = fit.predict(new, **options)
    assert found.estimate.to_numpy() == pytest.approx(mean, abs=1e-6)
    assert found.se.to_numpy() ** 2 == pytest.approx(variance, rel=1e-6)
    drawn = fit.simulate(3000, True, data=new, new_groups=True, seed=1)
    left = covariances(fit, new, new)[0] - weights @ across.T
    assert (np.abs(drawn.mean(0) - mean) < 4 * np.sqrt(left.diagonal() / 3000)).all()
    assert np.abs(np.cov(drawn.T) - left).max() < 0.1 * one


@pytest.mark.parametrize("kind", KINDS)
def test_simulations_have_the_chosen_covariance(kind):
    data = series_data(4, groups=2, rows=8)
    fit = ml.fit(ml.Model(data=data, **KINDS[kind]))
    chosen = {fit.structure.index[0]: -0.6, "sigma": 1.0} | dict.fromkeys(
        ["sd g ar1"] * len(fit.random_sd), 1.0
    )
    drawn = fit.simulate(4000, parameters=chosen, seed=2)
    expected = serial(data, data, -0.6) + (kind == "latent") * np.eye(len(data))
    assert np.abs(np.cov(drawn.T) - expected).max() < 0.15


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(list(KINDS)), st.integers(-6, 6), st.integers(-3, 6), st.integers(0, 99))
def test_units_origins_and_order_do_not_matter(kind, y_power, t_power, seed):
    data = series_data(5, whole=False)
    other = data.sample(frac=1, random_state=seed)
    other = other.assign(y=(other.y + 1e3) * 10.0**y_power, t=(other.t + 1e4) * 10.0**t_power)
    one, two = (ml.fit(ml.Model(data=d, **KINDS[kind]), "ml") for d in (data, other))
    assert two.loglik + len(data) * y_power * np.log(10) == pytest.approx(one.loglik, abs=1e-5)
    assert two.se["x"] / 10.0**y_power == pytest.approx(one.se["x"], rel=1e-3)


def test_a_series_with_no_noise_or_no_change_is_a_boundary_fit():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(200) // 20, "t": np.arange(200) % 20})
    shocks = rng.normal(size=201)
    data["smooth"] = (shocks[1:] + 0.5 * shocks[:-1]).reshape(10, 20).cumsum(1).ravel()
    data["level"] = rng.normal(size=10)[data.g] + shocks[1:] - 0.5 * shocks[:-1]
    for y, limit, bound in (
        ("smooth", ml.Model("smooth ~ 1", data, residual_correlation="ar1(t | g)"), {"sigma": 0}),
        ("level", ml.Model("level ~ (1 | g)", data), {"ar1_rho g": 1}),
    ):
        fit = ml.fit(ml.Model(f"{y} ~ ar1(t | g)", data))
        assert fit.loglik == pytest.approx(ml.fit(limit).loglik, abs=1e-4)
        assert fit.parameters.estimate[list(bound)].to_dict() == bound
        assert (fit.converged, fit.on_boundary) == (True, True)


def test_fits_with_no_maximum_say_so():
    data = series_data(1)
    with pytest.raises(ml.InputError, match="exactly"):
        ml.fit(ml.Model("I(2 * x + 1) ~ x + ar1(t | g)", data))
    with pytest.warns(ml.ReliabilityWarning, match="separation"):
        ml.fit(ml.Model("I(x > 0) ~ x + ar1(t | g)", data, "binomial"))


def test_a_row_with_no_response_is_interpolated():
    data = series_data(2).reset_index(drop=True)
    fit = ml.fit(ml.Model("y ~ x + ar1(t | g)", data.assign(y=data.y.mask(data.index < 5))))
    known, lost = data[5:], data[:5]
    whole, across, _ = covariances(fit, known, lost)
    line = fit.coef.iloc[0] + fit.coef.iloc[1] * data.x
    expected = line[:5] + across @ np.linalg.solve(whole, known.y - line[5:])
    assert fit.predict().estimate[:5].to_numpy() == pytest.approx(expected)


def test_spellings_of_time_agree():
    data = series_data(6)
    names = [f"v{k}" for k in range(40)]
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.t, "D")
    data["visit"] = pd.Categorical.from_codes(data.t, names, ordered=True)
    spellings = ["t", "0 + factor(t)", "factor(t) + 0", "I(t + 0.1)", "day", "visit"]
    fits = [ml.fit(ml.Model(f"y ~ x + ar1({time} | g)", data)) for time in spellings]
    assert [fit.loglik for fit in fits] == pytest.approx([fits[0].loglik] * len(fits), abs=1e-7)


def lattice(side):
    cells = np.arange(side * side).reshape(side, side)
    pairs = np.hstack(
        [[a.ravel(), b.ravel()] for a, b in ((cells[1:], cells[:-1]), (cells.T[1:], cells.T[:-1]))]
    )
    half = sparse.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), (side * side,) * 2)
    return pd.DataFrame(pairs.T, columns=["a", "b"]), (half + half.T).toarray()


def area_data(covariance, seed=1):
    """Three rows in each area but the first two."""
    rng = np.random.default_rng(seed)
    area = rng.permutation(np.repeat(np.arange(2, len(covariance)), 3))
    effects = rng.multivariate_normal(np.zeros(len(covariance)), covariance)
    return pd.DataFrame({"area": area, "y": effects[area] + 0.5 * rng.normal(size=len(area))})


@pytest.mark.parametrize("law", ["car", "leroux"])
def test_maps_against_dense_algebra(law):
    edges, w = lattice(6)
    tie = w if law == "car" else np.eye(36) - np.diag(w.sum(1)) + w
    data = area_data(np.linalg.inv(np.eye(36) - (0.25 if law == "car" else 0.7) * tie))
    fit = ml.fit(ml.Model("y ~ (1 | area)", data, random_distribution=law, neighbours=edges))
    own = fit.random_sd["area"].item() ** 2 * np.linalg.inv(np.eye(36) - fit.structure.item() * tie)
    whole = own[np.ix_(data.area, data.area)] + fit.sigma**2 * np.eye(len(data))
    assert fit.loglik == pytest.approx(restricted(data.y, np.ones((len(data), 1)), whole), abs=1e-7)
    expected = fit.coef.item() + own[:, data.area] @ np.linalg.solve(
        whole, data.y - fit.coef.item()
    )
    assert fit.predict({"area": range(36)}).estimate.to_numpy() == pytest.approx(expected, abs=1e-6)
    assert np.abs(np.cov(fit.simulate(3000, seed=1).T) - whole).max() < 0.12 * whole.max()
    with pytest.raises(ml.InputError, match="not in the model's neighbours"):
        fit.predict({"area": [99]}, new_groups=True)


def test_forms_of_a_known_matrix_agree_with_dense_algebra():
    precision = np.eye(25) - 0.25 * lattice(5)[1]
    covariance, order = np.linalg.inv(precision), np.random.default_rng(0).permutation(25)
    data, (i, j) = area_data(covariance), np.nonzero(np.tril(precision))
    table = pd.DataFrame(covariance).iloc[order, order[::-1]]
    forms = [
        {"covariance": table},
        {"covariance": table.rename(columns=str).reset_index()},
        {"covariance": {"area": (covariance[np.ix_(order, order)], order)}},
        {"precision": (sparse.csr_array(precision), range(25))},
        {"precision": pd.DataFrame({"i": i, "j": j, "value": precision[i, j]})},
    ]
    for form in forms:
        fit = ml.fit(ml.Model("y ~ (1 | area)", data, **form))
        whole = fit.random_sd["area"].item() ** 2 * covariance[np.ix_(data.area, data.area)]
        whole += fit.sigma**2 * np.eye(len(data))
        assert fit.loglik == pytest.approx(restricted(data.y, np.ones((len(data), 1)), whole))
        assert fit.model.random[0].field.matrix.nnz == np.count_nonzero(precision)


def test_an_identity_matrix_gives_the_plain_fit_and_its_errors():
    data = ml.datasets.load("sleepstudy")
    levels, formula = data.subject.unique(), "reaction ~ days + (days | subject)"
    plain = ml.fit(ml.Model(formula, data))
    fit = ml.fit(ml.Model(formula, data, covariance=(np.eye(18), levels)))
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-7)
    for table in (
        lambda f: f.parameters,
        lambda f: f.coef_table,
        lambda f: f.effect_intervals("subject"),
        lambda f: f.confint(),
        lambda f: f.marginal_means("days", at={"days": [0, 5]}).contrasts(),
    ):
        pd.testing.assert_frame_equal(
            table(fit), table(plain), rtol=2e-3, atol=1e-3, check_index_type=False
        )
    options = {"interval": "prediction", "uncertainty": ["fixed", "random"]}
    for kind in ("conditional", "population", "marginal"):
        found, expected = (f.predict(data[:3], kind, **options) for f in (fit, plain))
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3)


def test_likelihood_ratios():
    data = mixed.table("ovary")
    plain = ml.fit(ml.Model(f"{OVARY} + (1 | mare)", data))
    errors, latent = reference_fit("ovary_residual_ar1"), reference_fit("ovary_latent_ar1")
    for larger, share in ((errors, 1.0), (latent, 0.5)):
        test, statistic = ml.anova(larger, plain), 2 * (larger.loglik - plain.loglik)
        assert test.statistic == pytest.approx(statistic)
        assert test.p_value == pytest.approx(share * stats.chi2.sf(statistic, 1), rel=1e-4, abs=0)
    assert np.isnan(ml.anova(errors, latent).p_value)
    smaller = ml.Model("follicles ~ sin_t + ar1(visit | mare)", data)
    test = ml.anova(ml.fit(smaller), latent)
    expected = 2 * (ml.fit(latent.model, "ml").loglik - ml.fit(smaller, "ml").loglik)
    assert (test.method, test.statistic) == ("ml", pytest.approx(expected))


def test_a_profile_limit_is_where_the_held_fit_drops():
    fit = reference_fit("ovary_residual_ar1", "ml")
    for limit in fit.profile("ar1_rho residual").interval():
        held = ml.fit(fit.model.holding("ar1_rho residual", limit), "ml")
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


def test_normalized_residuals_are_the_whitened_errors():
    data = series_data(7).sort_values(["g", "t"])
    fit = ml.fit(ml.Model(data=data[::-1], **KINDS["residual"]))
    root = np.linalg.cholesky(covariances(fit, data, data)[0])
    expected = np.linalg.solve(root, data.y - fit.fitted[data.index])
    assert fit.residuals("normalized")[data.index].to_numpy() == pytest.approx(expected)


EDGES, W = lattice(3)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ ar1(x + t | g)", {}, "one variable for the time"),
        ("y ~ ar1()", {}, "one variable for the time"),
        ("y ~ x * ar1(t | g)", {}, r"with \+"),
        ("y ~ ar1(g | t)", {}, "numbers, dates"),
        ("y ~ ar1(area | factor(area))", {}, "only one time"),
        ("y ~ x", {"residual_correlation": "ar1(t)"}, "one row at a time"),
        ("y ~ x", {"residual_correlation": "t | g"}, "brackets"),
        ("y ~ x", {"residual_correlation": "(1 | g)"}, "Write residual_correlation"),
        ("t ~ x", {"residual_correlation": "ar1(x | g)", "family": "poisson"}, "latent series"),
        ("y ~ (1 | area)", {"random_distribution": "car"}, "need a map"),
        ("y ~ (1 | area) + (1 | g)", {"neighbours": EDGES}, "Name it"),
        ("y ~ (1 | g)", {"neighbours": EDGES}, "Make the labels agree"),
        ("y ~ (1 | area)", {"neighbours": W / W.sum(1, keepdims=True)}, "not symmetric"),
        ("y ~ (1 | area)", {"neighbours": W + np.eye(9)}, "different levels"),
        ("y ~ (1 | area)", {"covariance": W}, "not positive definite"),
        ("y ~ (1 | area)", {"covariance": np.eye(9) - 1 / 9}, "not positive definite"),
        ("y ~ (1 | area)", {"precision": np.diag(W.sum(1)) - W}, "not positive definite"),
        ("y ~ (1 | g)", {"covariance": np.eye(6)}, "which row"),
        ("y ~ (1 | area)", {"covariance": "K.csv"}, "cannot be read"),
        ("y ~ (1 | area)", {"covariance": np.eye(9), "precision": np.eye(9)}, "cannot have both"),
    ],
)
def test_refusals(formula, options, message):
    data = series_data(1).assign(area=np.arange(84) % 9)
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, data, **options)


def test_calls_of_the_other_engine_refuse_a_structure():
    model = ml.Model("y ~ x + ar1(t | g)", series_data(1))
    fit = ml.fit(model)
    for call in (
        lambda: ml.fit(model, overdispersion="quasi"),
        lambda: ml.fit(model, integration=11),
        lambda: ml.effect_intervals(model, "g"),
        fit.sandwich,
        lambda: fit.predict(kind="observed"),
    ):
        with pytest.raises(ml.InputError):
            call()


def test_command_line(capsys, tmp_path):
    edges, w = lattice(5)
    data = area_data(np.linalg.inv(np.eye(25) - 0.25 * w))
    data.to_csv(rows := tmp_path / "rows.csv", index=False)
    edges.to_csv(pairs := tmp_path / "edges.csv", index=False)
    expected = ml.fit(ml.Model("y ~ (1 | area)", data, neighbours=edges))
    given = [str(rows), "y ~ (1 | area)", "--neighbours", f"area={pairs}", "--json"]
    assert main(["fit", *given, "--effects", "--null", "y ~ 1", "--profile", "all"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["structure"] == pytest.approx(expected.structure.to_dict())
    assert (len(found["effects"]["area"]), found["anova"]["p_value"] < 0.01) == (25, True)
    assert main(["predict", *given]) == 0
    found = json.loads(capsys.readouterr().out)["predictions"]
    assert [row["estimate"] for row in found] == pytest.approx(expected.fitted.tolist())
    ovary = [str(mixed.DATA / "ovary.csv"), f"{OVARY} + (1 | mare)"]
    assert main(["fit", *ovary, "--residual-correlation", "ar1(visit | mare)"]) == 0
    assert "0.60744" in capsys.readouterr().out
