"""Cox models against survival and coxme, dense algebra and quadrature."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import marglik as ml
from marglik.interface.cli import main
from marglik.models import cox_joint
from tests.support import DATA, assert_right

FOLDER = DATA / "frailty"
REFERENCES = json.loads((FOLDER / "references.json").read_text())
PEERS = json.loads((FOLDER / "peers.json").read_text())
KIDNEY, VISITS = ml.datasets.load("kidney"), pd.read_csv(FOLDER / "visits.csv")
RATS = pd.read_csv(FOLDER / "rats_litter.csv")
FRAIL = "Surv(time, status) ~ age + female + (1 | id)"


def fitted(formula, data, method=None, integration="auto", **options):
    return ml.fit(ml.Model(formula, data, "cox", **options), method, integration=integration)


def breslow(eta, time, status):
    """The partial likelihood of each row of ``eta``, term by term."""
    at_risk = time[:, None] >= time[status == 1]
    return eta @ status - np.log(np.exp(eta) @ at_risk).sum(axis=-1)


def simulated(groups, size, seed, sd=0.8):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    x = rng.standard_normal(len(g))
    wait = rng.exponential(np.exp(-0.5 * x - sd * rng.standard_normal(groups)[g]))
    end = rng.exponential(3.0, len(g))
    return pd.DataFrame({"t": np.minimum(wait, end), "e": 1 * (wait < end), "x": x, "g": g})


@pytest.mark.parametrize("case", REFERENCES, ids=lambda case: case["id"])
def test_reference_fits(case):
    data, law = (
        KIDNEY if "kidney" in case["id"] else RATS,
        case.get("random_distribution", "normal"),
    )
    fit, within = fitted(case["formula"], data, random_distribution=law), case["tolerance"]
    efron = fitted(case["formula"], data, random_distribution=law, ties="efron")
    assert fit.integration == case["method"].lower()
    for found, expected in ((fit, case["expected"]), (efron, case["other_fits"][0])):
        se, ((group, sd),) = pd.Series(expected["fixed_se"]), expected["random_sd"].items()
        assert found.loglik == pytest.approx(expected["loglik"], abs=within["loglik_abs"])
        assert ((found.coef - pd.Series(expected["fixed"])).abs() / se).max() < 1e-4
        assert found.se.to_dict() == pytest.approx(expected["fixed_se"], rel=1e-4)
        assert found.random_sd[group].to_dict() == pytest.approx(sd, rel=1e-4)
    for mode in case["expected"]["conditional_modes"]:
        row = fit.effect_intervals(group).loc[int(mode["level"]), mode["term"]]
        expected = mode["mode"], mode["sd"]
        assert (row.estimate, row.conditional_sd) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("case", PEERS["coxph"], ids=lambda case: case["formula"])
def test_fits_curves_and_residuals_are_those_of_survival(case):
    fit = fitted(case["formula"], VISITS, ties=case["ties"], weights=case["weights"])
    assert fit.coef.to_dict() == pytest.approx(case["coef"], abs=1e-7)
    assert fit.se.to_numpy() == pytest.approx(case["se"], rel=1e-7)
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-7)
    for kind in ("martingale", "deviance"):
        assert fit.residuals(kind)[:9].to_numpy() == pytest.approx(case[kind], abs=1e-6)
    curves = fit.predict(PEERS["new"], times=PEERS["times"])
    for name, expected in case["curves"].items():
        assert curves[name].to_numpy() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("case", PEERS["coxme"], ids=lambda case: case["formula"])
def test_strata_crossed_frailties_and_slopes_are_those_of_coxme(case):
    fit = fitted(case["formula"], VISITS, ties=case["ties"])
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.coef.to_dict() == pytest.approx(case["coef"], abs=2e-4)
    assert fit.se.to_numpy() == pytest.approx(case["se"], rel=1e-3)
    assert pd.concat(fit.random_sd).to_numpy() == pytest.approx(case["sd"], rel=2e-3)


def test_the_adjusted_profile_and_second_order_term_by_dense_algebra():
    time, status = KIDNEY.time.to_numpy(), KIDNEY.status.to_numpy()
    design = np.column_stack([KIDNEY.age / 10, KIDNEY.female, np.eye(38)[KIDNEY.id - 1]])

    def criterion(sd, order):
        precision, point = np.diag([0, 0, *[sd**-2] * 38]), np.zeros(40)
        for _ in range(12):
            shares = (time[:, None] >= time[status == 1]) * np.exp(design @ point)[:, None]
            shares /= shares.sum(axis=0)
            means = shares.sum(axis=1)
            bend = design.T @ (np.diag(means) - shares @ shares.T) @ design + precision
            point += np.linalg.solve(bend, (status - means) @ design - precision @ point)
        h = breslow(design @ point, time, status) + stats.norm.logpdf(point[2:], 0, sd).sum()
        own = means @ design[:, 2:]
        second = 5 * own**2 / (24 * (own + sd**-2) ** 3) - own / (8 * (own + sd**-2) ** 2)
        return h - np.linalg.slogdet(bend / (2 * np.pi))[1] / 2 + (order == 2) * second.sum()

    for order, rule in ((1, "laplace"), (2, "laplace2")):
        best = optimize.minimize_scalar(lambda sd, k=order: -criterion(sd, k), bounds=(0.3, 1.5))
        fit = fitted(FRAIL, KIDNEY, "reml", rule)
        assert fit.random_sd["id"].item() == pytest.approx(best.x, abs=1e-4)


def test_the_second_order_term_rescues_laplace_for_gamma_frailties_with_few_events():
    formula, law = "Surv(time, status) ~ rx + (1 | litter)", {"random_distribution": "gamma"}
    exact, first, second = (
        fitted(formula, RATS, None, rule, **law).random_sd["litter"].item()
        for rule in ("auto", "laplace", "laplace2")
    )
    assert first < exact / 2
    assert second == pytest.approx(exact, rel=0.05)
    assert fitted(formula, RATS, "reml", **law).integration == "laplace2"


@pytest.mark.parametrize("work", [1e12, 1e5], ids=["dense", "thinned"])
def test_the_curvature_and_its_determinant_against_differences(work, monkeypatch):
    monkeypatch.setattr(cox_joint, "EXACT_WORK", work)
    rng, data = np.random.default_rng(0), simulated(220, 3, 2)
    data = data.assign(t=np.ceil(100 * data.t), s=data.index % 2, w=rng.uniform(1, 2, 660))
    data["from"] = data.t * rng.random(660) - 3
    formula = "Surv(from, t, e) ~ x + strata(s) + (x | g)"
    latent = ml.Model(formula, data, "cox", ties="efron", weights="w").latent
    joint, at = latent.joint, latent.places([*latent.random, "coef"])
    block, (point, way) = joint.block(at), 0.2 * rng.standard_normal((2, joint.size))
    assert block.is_dense == (work > 1e8)
    factor, ends = block.expand(point).factor(0.0), point + np.outer([1e-5, -1e-5], way)
    values, slopes = joint.slopes(ends)
    assert (values[0] - values[1]) / 2e-5 == pytest.approx(block.expand(point).gradient @ way)
    assert (slopes[0] - slopes[1]) / 2e-5 == pytest.approx(
        joint.bend(point, way[None])[0], abs=1e-5
    )
    ahead, behind = (block.expand(end).factor(0.0).log_determinant() for end in ends)
    assert (ahead - behind) / 2e-5 == pytest.approx(block.determinant_slope(point, factor) @ way)
    whole, eye = -joint.bend(point, np.eye(joint.size)[at])[:, at], np.eye(len(at))
    close = 1e-9 if block.is_dense else 0.05
    assert factor.log_determinant() == pytest.approx(np.linalg.slogdet(whole)[1], abs=close)
    assert factor.solve(whole) == pytest.approx(eye, abs=close)
    root = factor.correlate(eye)
    assert factor.standardise(root) == pytest.approx(eye, abs=1e-9)
    assert factor.pull_back(eye) == pytest.approx(root.T, abs=1e-9)
    assert np.linalg.slogdet(root)[1] == pytest.approx(-factor.log_determinant() / 2)


def test_thinned_event_times_give_the_exact_fit_closely(monkeypatch):
    data, formula = simulated(400, 2, 3), "Surv(t, e) ~ x + (1 | g)"
    monkeypatch.setattr(cox_joint, "EXACT_WORK", 1e12)
    exact = fitted(formula, data)
    monkeypatch.setattr(cox_joint, "EXACT_WORK", 1e6)
    thinned = fitted(formula, data)
    assert 0 < abs(thinned.loglik - exact.loglik) < 0.01
    gaps = (thinned.parameters - exact.parameters).abs().div(exact.parameters.se, axis=0)
    assert gaps.max(axis=None) < 0.005


def test_thinning_gives_way_where_a_few_frailties_outweigh_the_risk_sets(monkeypatch):
    data, formula = simulated(250, 4, 4, sd=5.0), "Surv(t, e) ~ x + (1 | g)"
    exact = fitted(formula, data)
    monkeypatch.setattr(cox_joint, "EXACT_WORK", 1e6)
    thinned = fitted(formula, data)
    assert thinned.estimate.criterion.block.finer is not None
    gaps = (thinned.parameters - exact.parameters).abs().div(exact.parameters.se, axis=0)
    assert gaps.max(axis=None) < 0.02


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from(["breslow", "efron"]), st.integers(-8, 8))
def test_order_units_split_rows_and_repeats_change_nothing(seed, ties, power):
    rng, data = np.random.default_rng(seed), simulated(12, 4, seed)
    data = data.assign(t=np.ceil(8 * data.t), w=rng.integers(1, 3, 48), start=0.0)
    weighted = fitted("Surv(t, e) ~ x + (1 | g)", data, ties=ties, weights="w")
    rows = data.loc[data.index.repeat(data.w)]
    rows = pd.concat([rows.assign(t=rows.t / 2, e=0), rows.assign(start=rows.t / 2)])
    rows = rows.assign(x=(rows.x + 1000) * 10.0**power).sample(frac=1, random_state=seed)
    other = fitted("Surv(exp(start), exp(t), e) ~ x + (1 | g)", rows, ties=ties)
    assert other.loglik == pytest.approx(weighted.loglik, abs=1e-5)
    assert other.coef["x"] * 10.0**power == pytest.approx(weighted.coef["x"], abs=1e-4)


def test_marginal_curves_of_a_gamma_frailty_are_its_laplace_transform():
    fit, new = fitted(FRAIL, KIDNEY, random_distribution="gamma"), {"age": [40], "female": [1]}
    hazard = fit.baseline_hazard.cumulative_hazard[[30, 152]].to_numpy()
    hazard, variance = hazard * np.exp(fit.coef @ [40, 1]), fit.random_sd["id"].item() ** 2
    curves = fit.predict(new, "marginal", times=[1, 30, 152.5, 600])
    expected = [1, *(1 + variance * hazard) ** (-1 / variance), np.nan]
    assert curves.estimate.to_numpy() == pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert (curves.lower < curves.estimate)[1:3].all()
    assert fit.predict(new, "marginal").estimate[0] == pytest.approx(np.exp(fit.coef @ [40, 1]))


def test_a_curve_s_error_is_that_of_the_poisson_model_with_a_parameter_for_each_jump():
    fit, time = fitted(FRAIL, KIDNEY), KIDNEY.time.to_numpy()
    events = KIDNEY.time[KIDNEY.status == 1].value_counts().sort_index().rename(float)
    jumps = events / [fit.fitted[time >= at].sum() for at in events.index]
    i, k = np.nonzero(time[:, None] >= jumps.index.to_numpy())
    rows = np.column_stack([KIDNEY.age, KIDNEY.female, np.eye(38)[KIDNEY.id - 1]])
    design, means = (
        np.column_stack([rows[i], np.eye(len(jumps))[k]]),
        fit.fitted[i] * jumps.values[k],
    )
    information = (design.T * means.to_numpy()) @ design
    information[range(2, 40), range(2, 40)] += fit.random_sd["id"].item() ** -2
    before = jumps * (jumps.index <= 100)
    slope = np.append(rows[0], before / before.sum())
    ahead, behind = (fit.estimate.state.point + s * fit.estimate.spread[0] for s in (1e-5, -1e-5))
    ends = [fit.estimate.model.values_at(point) for point in (ahead, behind)]
    logs = [
        np.log(base.levels[len(before[:100.0]) - 1]) - base.shift + latent.given(end).etas[0][0]
        for latent in [fit.estimate.model]
        for end, base in zip(ends, map(latent.baseline, ends), strict=True)
    ]
    variance = slope @ np.linalg.solve(information, slope) + ((logs[0] - logs[1]) / 2e-5) ** 2
    found = fit.predict(KIDNEY[:1], scale="link", times=100)
    assert found.se.item() == pytest.approx(np.sqrt(variance), rel=1e-6)


def test_simulated_times_follow_the_curves_and_the_censoring():
    data = simulated(150, 4, 4).assign(s=lambda rows: rows.index % 2)
    fit = fitted("Surv(t * (1 + s), e) ~ x + strata(s) + (1 | g)", data, "reml")
    drawn = fit.simulate(40, seed=1)
    assert drawn.shape == (40, 600, 2)
    assert drawn[..., 1].mean() == pytest.approx(data.e.mean(), abs=0.02)
    again = pd.DataFrame([fit.refit(y).parameters.estimate for y in drawn[:12]])
    assert ((again.mean() - fit.parameters.estimate).abs() < 4 * again.sem()).all()
    complete = fitted("Surv(t) ~ x + strata(s)", data)
    new, time = {"x": [-1, 1], "s": [0, 1]}, [data.t[data.s == s].iloc[0] for s in (0, 1)]
    lasted = (complete.simulate(1500, data=new, seed=2)[..., 0] > time).mean(axis=0)
    curves = complete.predict(new, times=time).estimate.to_numpy()[[0, 3]]
    assert lasted == pytest.approx(curves, abs=4 * 0.5 / np.sqrt(1500))


def test_curves_for_unknown_log_normal_frailties_are_unbiased():
    fit, v = fitted("Surv(t, e) ~ x + (1 | g)", simulated(3000, 4, 0)), np.linspace(-6, 6, 201)
    truth = np.exp(-np.exp(0.8 * v)) @ special.softmax(-0.5 * v**2)
    for kind, expected in (("marginal", truth), ("population", np.exp(-1))):
        found = fit.predict({"x": [0]}, kind, times=1).iloc[0]
        assert found.estimate == pytest.approx(expected, abs=3 * found.se)
        assert found.se < 0.01


def test_draws_and_a_bayes_factor_against_quadrature():
    data = simulated(2, 12, 5, sd=1.5)
    priors = ml.Priors(ml.Normal(0, 1), sd=ml.HalfNormal(1))
    model = ml.Model("Surv(t, e) ~ x + (1 | g)", data, "cox", priors=priors)
    # Only the difference of the two frailties enters, and its variance is 2 sd².
    slopes, gaps = np.linspace(-3, 3, 121), np.linspace(-8, 8, 3200)
    eta = np.multiply.outer(slopes, data.x.values)[:, None] + np.outer(gaps, data.g)
    heights = np.exp(breslow(eta, data.t.to_numpy(), data.e.to_numpy()))
    heights = heights @ special.k0(np.abs(gaps) / np.sqrt(2))
    density = heights * stats.norm.pdf(slopes)
    density /= density.sum() * 0.05
    tree = ml.sample(model, 500, seed=1, workers=1)
    mean = density @ slopes * 0.05
    sd = np.sqrt(density @ (slopes - mean) ** 2 * 0.05)
    assert float(tree.posterior["coef"].mean()) == pytest.approx(mean, abs=4 * sd / np.sqrt(500))
    risks = ml.Draws(model, tree).predict({"x": [1.0]}, "population", scale="link")
    assert risks.estimate[0] == pytest.approx(float(tree.posterior["coef"].mean()))
    result = ml.bayes_factor(
        model, "x = 0", draws=500, method="savage-dickey", tolerance=0.05, seed=1, workers=1
    )
    assert_right(result, np.log(density[60] / stats.norm.pdf(0)), 0.005)


def test_curves_from_the_h_likelihood_agree_with_the_fit():
    fit = fitted("Surv(t, e) ~ x + (1 | g)", simulated(20, 15, 6), "reml")
    draws = ml.Draws(fit.model, ml.sample(fit.model, 200, target="h-likelihood", seed=1, workers=1))
    new = {"x": [0.0], "g": [3]}
    found, expected = (each.predict(new, times=0.5).iloc[0] for each in (draws, fit))
    assert found.estimate == pytest.approx(expected.estimate, abs=0.25 * expected.se)
    assert found.se == pytest.approx(expected.se, rel=0.15)
    assert draws.simulate(3, seed=1).shape == (3, 300, 2)


def test_comparisons_need_the_same_risk_sets():
    plain, full = (fitted(formula, KIDNEY) for formula in (FRAIL[:-11], FRAIL))
    test = ml.anova(plain, full)
    assert test.p_value == pytest.approx(stats.chi2.sf(2 * (full.loglik - plain.loglik), 1) / 2)
    shifted = fitted("Surv(time, status) ~ I(age + 50) + (1 | id)", KIDNEY, "reml")
    test = ml.anova(shifted, fitted(FRAIL, KIDNEY, "reml"))
    assert (test.method, test.table["df"].iloc[1]) == ("ml", 1)
    for other in (
        fitted(FRAIL, KIDNEY, ties="efron"),
        fitted(FRAIL + " + strata(disease)", KIDNEY),
    ):
        with pytest.raises(ml.InputError, match="different strata or ties"):
            ml.anova(plain, other)
        with pytest.raises(ml.InputError, match="different strata or ties"):
            ml.bayes_factor(other.model, plain.model)


def test_a_flat_prior_on_an_infinite_coefficient_is_refused():
    model = ml.Model(
        "Surv(time, status) ~ I(1 - status)", KIDNEY, "cox", priors=ml.Priors(ml.Flat())
    )
    with pytest.raises(ml.InputError, match="improper"):
        ml.sample(model, seed=1)


def test_boundaries_aliases_and_infinite_estimates():
    data = KIDNEY.assign(row=range(76), never=1 - KIDNEY.status)
    plain = fitted("Surv(time, status) ~ age", data)
    for law in ("normal", "gamma"):
        fit = fitted("Surv(time, status + 1) ~ age + (1 | row)", data, random_distribution=law)
        assert fit.random_sd["row"].item() == 0
        assert fit.loglik == pytest.approx(plain.loglik, abs=1e-5)
    fit = fitted("Surv(time, status) ~ 0 + female + disease + strata(female)", data)
    assert list(fit.coef.index) == ["diseaseGN", "diseaseOther", "diseasePKD"]
    with pytest.warns(ml.ReliabilityWarning, match="rising along never,"):
        fit = fitted("Surv(time, status) ~ age + never + (1 | id)", data)
    assert fit.se.isna().tolist() == [False, True]
    with pytest.raises(ml.InputError, match="never is infinite"):
        fitted("Surv(time, status) ~ age + never + (1 | id)", data, "reml")
    with pytest.raises(ml.EstimationError, match="orders the events"):
        fitted("Surv(time, status) ~ I(-time)", data)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("time ~ age", {}, "needs the response Surv"),
        ("Surv(time, age) ~ female", {}, "a status of 1 for an event"),
        ("Surv(time, 0 * status) ~ age", {}, "has no event"),
        ("Surv(age, time, status) ~ female", {}, "a stop after the start"),
        ("Surv(time, status) ~ frailty(id)", {}, "as a random effect"),
        ("Surv(time, status) ~ strata(id) + (1 | id)", {}, "absorbs that frailty"),
        ("Surv(time, status) ~ strata(female) + strata(disease)", {}, "in one term"),
        (FRAIL, {"ties": "exact"}, "Unknown ties"),
        (FRAIL, {"random_distribution": "student_t"}, "log-normal or gamma"),
        (FRAIL, {"family": "binomial"}, "for the cox family"),
        ("time ~ age", {"family": "gamma", "ties": "efron"}, "for the cox family"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, KIDNEY, **{"family": "cox"} | options)


def test_profiles_copies_files_and_the_command_line(tmp_path, capsys):
    fit = fitted(FRAIL, KIDNEY, random_distribution="gamma", ties="efron")
    end = fit.profile("female").interval()[0]
    held = f"Surv(time, status) ~ age + offset({end} * female) + (1 | id)"
    lower = fitted(held, KIDNEY, random_distribution="gamma", ties="efron").loglik
    assert 2 * (fit.loglik - lower) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    ml.save(fit, tmp_path / "fit.nc")
    for other in (ml.load(tmp_path / "fit.nc"), ml.fit(pickle.loads(pickle.dumps(fit.model)))):
        pd.testing.assert_frame_equal(other.predict(times=30), fit.predict(times=30))
    options = "--family cox --ties efron --random-distribution gamma --times 30,90 --json"
    assert main(["predict", "kidney", FRAIL, *options.split()]) == 0
    second = json.loads(capsys.readouterr().out)["predictions"][1]
    assert (second["time"], second["estimate"]) == (90, fit.predict(times=90).estimate.iloc[0])
