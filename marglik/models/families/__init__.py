"""The registry of families. A family's first entry has its default link."""

import re

from marglik.errors import InputError, unknown
from marglik.models.families.base import Family, Response, Rows
from marglik.models.families.betabinomial import BetaBinomial
from marglik.models.families.binomial import Cloglog, Logit, Probit
from marglik.models.families.cox import Cox
from marglik.models.families.gamma import Gamma
from marglik.models.families.gaussian import Gaussian
from marglik.models.families.location_scale import ExtremeValue, Huber, Logistic, StudentT
from marglik.models.families.multinomial import DirichletMultinomial, Multinomial
from marglik.models.families.negative_binomial import NegativeBinomial
from marglik.models.families.poisson import Poisson

__all__ = ["FAMILIES", "Family", "Gaussian", "Logit", "Probit", "Response", "Rows", "find_family"]

FAMILIES: tuple[Family, ...] = (
    Gaussian(),
    Logit(),
    Probit(),
    Cloglog(),
    Poisson(),
    NegativeBinomial(),
    Gamma(),
    StudentT(1.0),
    Logistic(),
    ExtremeValue(of_maxima=True),
    ExtremeValue(of_maxima=False),
    Huber(1.345),
    BetaBinomial(),
)
# Those that only the general engine can fit.
_WHOLE: tuple[Family, ...] = (Cox(), Multinomial(), DirichletMultinomial())
_ALIASES = {"gumbel": "extreme_value", "huber": "huber(1.345)"}
# The families that take a constant, with its name and its range.
_WITH_CONSTANT = {"student_t": (StudentT, "df", 0.1, 1e6), "huber": (Huber, "k", 0.01, 30.0)}


def _with_constant(name: str) -> Family | None:
    """The family that text such as ``student_t(4)`` or ``huber(k=1.5)`` names."""
    kind, _, rest = "".join(name.split()).partition("(")
    if kind not in _WITH_CONSTANT:
        return None
    build, key, least, most = _WITH_CONSTANT[kind]
    given = re.fullmatch(rf"(?:{key}=)?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\)", rest)
    if given is None or not least <= float(given[1]) <= most:
        raise InputError(
            f"The {kind} family needs its {key}, from {least:g} to {most:g}, in brackets, as in "
            f"'{kind}(3)'; not {name!r}."
        )
    return build(float(given[1]))


def find_family(name: str, link: str | None) -> Family:
    """The family of this name, with this link or its default one."""
    key = _ALIASES.get(str(name).lower(), str(name).lower())
    own = _with_constant(key)
    links = {f.link: f for f in ([own] if own else [f for f in FAMILIES + _WHOLE if f.name == key])}
    if str(name).lower() in ("quasibinomial", "quasipoisson"):
        raise InputError(
            f"Choose the {name.lower().removeprefix('quasi')} family, and fit it with "
            "overdispersion set to 'quasi'."
        )
    if not links:
        known = [family.name.partition("(")[0] for family in FAMILIES + _WHOLE]
        raise unknown("family", name, dict.fromkeys([*known, *_WITH_CONSTANT]))
    if link is not None and link not in links:
        raise unknown(f"link for the {name} family,", link, links)
    return links[link or next(iter(links))]
