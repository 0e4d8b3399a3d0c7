import numpy as np
import pytest
from scipy.special import ndtr

import marglik as ml
from tests.small.cases import CASES, MODELS, calcium, data_of, profile_of

PIVOTS = {"wald": "wald", "r": "r", "rstar": "rstar", "wald_adjusted": "modified-wald"}


def check(name, found):
    case = CASES[name]
    tolerance = case["tolerance"]
    for key, expected in case["expected"].items():
        if key not in ("psi0", "theta", "profile_psi"):
            atol = tolerance["by_key"].get(key, tolerance["atol"])
            np.testing.assert_allclose(
                found[key], expected, tolerance.get("rtol", 0), atol, err_msg=key
            )


def read(profile, value, scale=np.asarray):
    """What a case stores; ``scale`` takes the parameter to the case's own."""
    row = profile.curve(values=[value]).iloc[0]
    found = {key: row[key] for key in ("q", "r_inf", "r_np")}
    for key, pivot in PIVOTS.items():
        found[key] = profile.statistic(value, pivot)
        found[f"p_two_sided_{key}"] = profile.pvalue(value, pivot)
        found[f"ci95_{key}"] = scale(profile.interval(0.95, pivot))
    for key, own in (("", profile.estimate), ("adjusted_", profile.modified_estimate)):
        se = profile.modified_se if key else profile.se
        found |= {f"{key}mle": scale(own), f"{key}se": se / own if scale is np.log else se}
    return found | {
        "significance_lugannani_rice": profile.significance(value, "lugannani-rice"),
        "rstar_at_mle": profile.statistic(profile.estimate, "rstar"),
        "inf_max": profile.diagnostics["INF"],
        "np_max": profile.diagnostics["NP"],
    }


@pytest.mark.parametrize("name", MODELS)
def test_regressions(name):
    fit, profile = profile_of(name)
    value, is_scale = CASES[name]["expected"]["psi0"], profile.name == "sigma"
    found = read(profile, np.exp(value), np.log) if is_scale else read(profile, value)
    found["mle_all"] = [*fit.coef, *([np.log(fit.sigma)] if fit.sigma > 0 else [])]
    if "rstar_cc" in CASES[name]["expected"]:
        found["rstar_cc"] = profile.statistic(value, "rstar", continuity=True)
        found["ci95_rstar_cc"] = profile.interval(0.95, "rstar", continuity=True)
    check(name, found)
    table = profile_of(name)[1].table(np.exp(value) if is_scale else value)
    for key, pivot in PIVOTS.items():  # The table starts its searches elsewhere.
        limits = table.loc[pivot, ["lower", "upper"]].to_numpy()
        found[f"ci95_{key}"] = np.log(limits) if is_scale else limits
        found[key], found[f"p_two_sided_{key}"] = table.loc[pivot, ["statistic", "p_value"]]
    check(name, found)


def test_one_cauchy_observation():
    model = ml.Model("y ~ 1", data_of("cauchy_n1"), "cauchy", dispersion=1)
    profile, values = ml.fit(model).profile("(Intercept)"), CASES["cauchy_n1"]["expected"]["theta"]
    found = {"mle": profile.estimate, "se": profile.se}
    found["rstar_at_mle"] = profile.statistic(profile.estimate, "rstar")
    for pivot in ("wald", "r", "score", "rstar"):
        found[pivot] = profile.statistic(values, pivot)
        found[f"significance_{pivot}"] = profile.significance(values, pivot)
        found[f"ci95_{pivot}"] = profile.interval(0.95, pivot)
    check("cauchy_n1", found)
    assert found["ci95_score"] == (-np.inf, np.inf)


@pytest.mark.parametrize("name", ["exponential_rate", "exponential_rate_n1"])
def test_exponential_rate(name):
    """The intercept is minus the log of the rate, which turns the sign of every pivot."""
    profile = ml.fit(ml.Model("hours ~ 1", data_of(name), "gamma", dispersion=1)).profile(
        "(Intercept)"
    )
    value = CASES[name]["expected"]["psi0"]
    found = read(profile, -np.log(value), lambda logs: np.sort(np.exp(-np.atleast_1d(logs))))
    found |= {key: -found[key] for key in ("r", "q", "rstar", "r_inf", "r_np", "rstar_at_mle")}
    found["significance_lugannani_rice"] = 1 - found["significance_lugannani_rice"]
    (rate,), se = found["mle"], found["mle"][0] * found["se"]
    wald = (rate - value) / se  # Wald's pivot alone depends on the scale.
    found |= {"se": se, "wald": wald, "ci95_wald": rate + 1.959964 * se * np.array([-1, 1])}
    check(name, found | {"p_two_sided_wald": 2 * ndtr(-abs(wald))})


@pytest.mark.parametrize(("prefix", "power"), [("calcium", ""), ("calcium_squared", "^2")])
def test_calcium(prefix, power):
    fit = ml.fit(calcium(f"exp(logs) * (1 + time^g){power}"))
    for name in ("b0", "b1", "g", "logs"):
        expected, profile = CASES[f"{prefix}_{name}"]["expected"], fit.profile(name)
        found = read(profile, expected["psi0"]) | {"max_loglik": fit.loglik}
        found["rstar_frw"] = profile.statistic(expected["psi0"], "rstar-frw")
        found["ci95_rstar_frw"] = profile.interval(0.95, "rstar-frw")
        for pivot in ("r", "rstar", "rstar-frw"):
            along = profile.statistic(expected["profile_psi"], pivot)
            found[f"profile_{pivot.replace('-', '_')}"] = along
        check(f"{prefix}_{name}", found)


@pytest.mark.parametrize("name", ["vonb_ml", "vonb_reml"])
@pytest.mark.parametrize("start", [(1000, 0.3, 0), (500, 1, 0)])
def test_von_bertalanffy(name, start):
    case, starts = CASES[name], dict(zip(["linf", "k", "t0"], start, strict=True))
    fit = ml.fit(ml.NonlinearModel(case["formula"], data_of(name), starts), case["method"])
    expected = case["expected"]
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-5)
    assert fit.sigma == pytest.approx(expected["sigma"], rel=1e-5)
    assert fit.se.to_dict() == pytest.approx(
        expected["fixed_se"], rel=case["tolerance"]["fixed_se_rel"]
    )
    for term, value in expected["fixed"].items():
        assert fit.coef[term] == pytest.approx(value, abs=1e-3 * fit.se[term])


def test_conditional_sampling_of_the_t_sample():
    model = ml.Model("y ~ 1", data_of("t3_conditional_sampling"), "student_t(3)")
    draws = ml.sample(model, 20_000, target="conditional", seed=1)
    case, pivots = CASES["t3_conditional_sampling"], draws["pivots"]
    found = {"configuration": pivots["configuration"].to_numpy()}
    found["probabilities"] = chances = case["expected"]["probabilities"]
    for key, name in (("z1", "z_coef"), ("z2", "z_sigma")):
        z = pivots[name].to_numpy()
        found |= {f"{key}_mean": z.mean(), f"{key}_sd": z.std()}
        found[f"{key}_quantiles"] = np.quantile(z, chances)
    check("t3_conditional_sampling", found)
    table, exact = ml.conditional_intervals(draws), CASES["t3_location"]["exact"]
    row, truth = table.loc["(Intercept)"].to_numpy(), [*exact["ci95"], exact["p_two_sided"]]
    assert (np.abs(row[:3] - truth) < 4 * row[3:]).all()
    row, truth = table.loc["sigma"].to_numpy(), np.exp(CASES["t3_log_scale"]["exact"]["ci95"])
    assert (np.abs(row[:2] - truth) < 4 * row[3:5]).all()
