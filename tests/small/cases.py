"""The stored higher-order cases, and the model of each."""

import json

import marglik as ml
from tests.support import DATA, table

CASES = {c["id"]: c for c in json.loads((DATA / "small" / "references.json").read_text())}
_VENICE = "sea ~ I((year - 1956) / 10)"
_SHIPS = (
    "incidents ~ factor(year) + factor(period) + I(1 * (type == 'D')) + c + offset(log(service))"
)
#: Each case's formula, family and parameter.
MODELS = {
    "t3_location": ("y ~ 1", "student_t(3)", "(Intercept)"),
    "t3_log_scale": ("y ~ 1", "student_t(3)", "sigma"),
    "airway_type": ("response ~ age + sex + lubricant + duration + type", "binomial", "type"),
    "urine_urea": ("r ~ gravity + ph + osmo + cond + calc + urea", "binomial", "urea"),
    "crying_babies_lull": ("cbind(not_crying, crying) ~ factor(day) + lull", "binomial", "lull"),
    "two_by_two": ("cbind(successes, trials - successes) ~ x", "binomial", "x"),
    "doctors_smoking": (
        "deaths ~ factor(age) + smoke + offset(log(person_years))",
        "poisson",
        "smoke",
    ),
    "ships_type_c": (_SHIPS, "poisson", "c"),
    "venice_trend": (_VENICE, "extreme_value", 1),
    "venice_log_scale": (_VENICE, "extreme_value", "sigma"),
    "houses_front": ("price ~ bdroom + floor + rooms + front", "logistic", "front"),
    "nuclear_pt": ("log(cost) ~ date + log(cap) + ne + ct + log(cum_n) + pt", "student_t(4)", "pt"),
    "normal_mean": ("diff ~ 1", "gaussian", "(Intercept)"),
}


def data_of(name):
    stored = CASES[name]["data"]
    if isinstance(stored, dict):
        return stored
    path = DATA / "small" / stored
    data = ml.read_table(path) if path.exists() else table(stored)
    return data.assign(c=1.0 * (data["type"] == "C")) if name == "ships_type_c" else data


def calcium(variance="exp(logs) * (1 + time^g)"):
    start = {"b0": 4, "b1": 0.1, "g": 1, "logs": 0}
    data = data_of("calcium_b0")
    return ml.NonlinearModel("cal ~ b0 * (1 - exp(-b1 * time))", data, start, variance)


def profile_of(name):
    formula, family, parameter = MODELS[name]
    fit = ml.fit(ml.Model(formula, data_of(name), family))
    return fit, fit.profile(fit.coef.index[parameter] if parameter == 1 else parameter)
