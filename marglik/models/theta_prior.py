"""From a user's priors for θ, and the defaults for the rest, to their compiled form."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from marglik.errors import InputError
from marglik.models import priors
from marglik.models.design import Design
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.prior_resolution import LATENT_VARIANCES
from marglik.models.random_terms import RandomTerm
from marglik.models.theta import LAWS, CompiledTheta, log_theta_prior
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.vector import LOG_2PI

DEFAULT_CORRELATION = priors.LKJ(2.0)
# A knee, as a share of the standard deviation at the mode.
_KNEE = 0.7
_RULED_OUT = 300.0


def standardiser(design: Design) -> Floats:
    """B such that ``matrix @ B`` has columns of mean square 1, centred beside an intercept."""
    sizes = np.linalg.norm(design.spread, axis=0)
    if sizes.all():
        return np.diag(1 / np.hypot(sizes, design.mean))
    constant = int(sizes.argmin())
    sizes[constant] = abs(design.mean[constant])
    back = np.diag(1 / sizes)
    back[constant] = -design.mean / (sizes * design.mean[constant])
    back[constant, constant] = 1 / sizes[constant]
    return back


class Dispersion(NamedTuple):
    """A dispersion formula in θ's last coordinates x: the user's coefficients are back @ x + shift.

    ``level`` is the value of the last one if the formula fixes it, and otherwise NaN.
    """

    back: Floats
    shift: Floats
    level: float


def dispersion_coordinates(model: Model) -> Dispersion:
    """Orthonormal slopes, centred if the formula spans a constant, then the mean log dispersion."""
    design = model.dispersion
    if design is None:
        return Dispersion(np.zeros((0, 1)), np.zeros(0), math.nan if model.family.dispersion else 0)
    size, constant = len(design.names), design.constant_direction()
    offset = float(design.offset.mean())
    if constant is None:
        back = np.column_stack([np.linalg.inv(design.root), np.zeros(size)])
        return Dispersion(back, np.zeros(size), offset)
    others = np.delete(np.eye(size), np.abs(constant).argmax(), axis=1)
    slopes = others @ np.linalg.inv(np.linalg.qr(design.spread @ others, mode="r"))
    slopes -= np.outer(constant, design.mean @ slopes)
    return Dispersion(np.column_stack([slopes, constant]), -offset * constant, math.nan)


def term_table(terms: tuple[RandomTerm, ...]) -> Integers:
    """The ``terms`` of a ``CompiledTheta``."""
    rows, coordinate, column, position = [], 0, 0, 0
    for term in terms:
        width, count = len(term.names), len(term.grouping)
        rows.append(
            (width, coordinate, column, count, position, LAWS.index(term.distribution.name))
        )
        coordinate += width * (width + 1) // 2
        column, position = column + width, position + width * count
    return np.array(rows, np.int64).reshape(-1, 6)


@dataclass(frozen=True, eq=False)
class ThetaPrior:
    """The prior of θ, and the coordinates that it is in.

    Attributes
    ----------
    backs
        For each term, the matrix that takes its effects to the user's columns.
    description
        Each prior as results print it.
    """

    compiled: CompiledTheta
    backs: tuple[Floats, ...]
    dispersion: Dispersion
    description: dict[str, str]

    @property
    def size(self) -> int:
        return len(self.compiled.knees)

    @property
    def sds(self) -> Integers:
        """Where θ has each column's standard deviation."""
        spans = (range(first, first + width) for width, first in self.compiled.terms[:, :2])
        return np.array([at for span in spans for at in span], np.int64)

    def guess(self, sd: float, level: float) -> Floats:
        """The θ, without knees, at which standardised columns have independent effects of ``sd``.

        If the prior all but rules that out, it is the sampled columns that have such effects.
        """
        plain = np.zeros(self.size)
        plain[self.sds], plain[-1] = math.log(sd), level
        theta, compiled = plain.copy(), self.compiled
        for width, first, column in compiled.terms[compiled.terms[:, 0] > 1, :3]:
            at = slice(column, column + width)
            root = np.linalg.qr(np.linalg.inv(compiled.to_standard[at, at]).T, mode="r").T
            root *= np.sign(root.diagonal())
            rests = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1))[:, ::-1]
            i, j = np.tril_indices(width, -1)
            own = np.append(np.log(sd * rests[:, 0]), np.arcsinh(root[i, j] / rests[i, j + 1]))
            theta[first : first + len(own)] = own
        roots = np.zeros(compiled.to_standard.shape)
        heights = [log_theta_prior(compiled, each, roots)[0] for each in (theta, plain)]
        return theta if heights[0] > heights[1] - _RULED_OUT else plain

    def with_knees(self, theta: Floats, free: Flags) -> tuple[Self, Floats]:
        """The prior with knees at these log standard deviations, and θ in its coordinates.

        A prior that piles up near 0, or keeps away from it, is better left on the log scale.
        """
        density = priors.LogScaleDensity(*self.compiled.scales[:, :7].T)
        bent = self.sds[(density.slope >= 1) & (density.power >= 0) & free[self.sds]]
        knees, moved = np.zeros(self.size), theta.copy()
        knees[bent], moved[bent] = _KNEE * np.exp(theta[bent]), math.asinh(1 / _KNEE)
        return replace(self, compiled=self.compiled._replace(knees=knees)), moved


def resolve_theta_prior(model: Model, joint: JointPrior) -> ThetaPrior:
    """The prior of a model's θ; ``joint`` has that of its dispersion."""
    model.require_plain()
    terms, dispersion = term_table(model.random), dispersion_coordinates(model)
    backs = tuple(effect_basis(model, term) for term in model.random)
    description: dict[str, str] = {}
    parts = [
        _term_prior(model, term, back, description)
        for term, back in zip(model.random, backs, strict=True)
    ]
    size = int((terms[:, 0] * (terms[:, 0] + 1) // 2).sum()) + dispersion.back.shape[1]
    spread, constant = _dispersion_prior(model, dispersion, description)
    compiled = CompiledTheta(
        terms,
        np.zeros(size),
        np.concatenate([np.zeros(0), *map(np.diag, backs)]),
        np.array(block_diag(np.zeros((0, 0)), *(part[0] for part in parts)), order="C"),
        np.concatenate([np.zeros((0, 9)), *(part[1] for part in parts)]),
        np.hstack([np.zeros((len(spread), size + 1 - spread.shape[1])), spread]).copy(order="C"),
        joint.dispersion or priors.LogScaleDensity(),
        model.family.weight_unit(model.response) if joint.total_scale else 0.0,
        constant + sum(part[2] for part in parts),
    )
    return ThetaPrior(compiled, backs, dispersion, description)


def default_scale_prior(model: Model, size: float = 1.0) -> priors.ScalePrior:
    """The default for a standard deviation, ``size`` times that for a standardised column."""
    if model.family.dispersion == "sigma":
        unit = model.family.weight_unit(model.response)
        return priors.HalfCauchy(size / math.sqrt(unit), scaled=True)
    return priors.HalfStudentT(3.0, size * math.sqrt(LATENT_VARIANCES.get(model.family.link, 1.0)))


def effect_basis(model: Model, term: RandomTerm) -> Floats:
    """Effects are sampled on the columns that their prior is for; on others it has spikes.

    Defaults alone are for centred columns, so that a covariate's origin does not matter.
    """
    group, given, design = term.grouping.name, model.effect_priors, term.design
    if group in given.correlations or any((group, name) in given.scales for name in term.names):
        return np.diag(1 / np.hypot(np.linalg.norm(design.spread, axis=0), design.mean))
    return standardiser(design)


def _term_prior(
    model: Model, term: RandomTerm, back: Floats, description: dict[str, str]
) -> tuple[Floats, Floats, float]:
    """A term's part of ``to_standard``, ``scales`` and ``constant``."""
    group, width, given = term.grouping.name, len(term.names), model.effect_priors
    chosen = [given.scales.get((group, name)) for name in term.names]
    correlation = given.correlations.get(group) if width > 1 else None
    to_given, standard = np.diag(np.diag(back)), standardiser(term.design)
    centred = " at the covariates' means" if (to_given != back).any() else ""
    lkj, rows = correlation or DEFAULT_CORRELATION, []
    sizes = np.linalg.norm(to_given if centred else standard, axis=1).tolist()
    for name, own, size, whole in zip(term.names, chosen, sizes, back, strict=True):
        kind, prior = own or ("sd", default_scale_prior(model, size))
        density = prior.on_log_scale()
        density = density.of_square_root() if kind == "variance" else density
        if not density.proper and density.slope <= 0:
            raise InputError(
                f"The posterior is improper: {prior!r} puts infinite mass where the {kind} of "
                f"{name} by {group} is 0. Give it a proper prior, such as HalfCauchy(1)."
            )
        rows.append((*density, getattr(prior, "scaled", False), lkj.eta))
        where = centred if np.count_nonzero(whole) > 1 else ""
        description[f"{kind} {group} {name}"] = f"{prior!r}{where}{'' if own else ' (default)'}"
    if width > 1:
        description[f"corr {group}"] = f"{lkj!r}{centred}{'' if correlation else ' (default)'}"
    return np.linalg.solve(standard, back), np.array(rows), lkj.log_constant(width)


def _dispersion_prior(
    model: Model, dispersion: Dispersion, description: dict[str, str]
) -> tuple[Floats, float]:
    """The last columns of ``spread``, and their log constant."""
    size, given = dispersion.back.shape[1], model.priors.dispersion
    rows = np.eye(size + 1)[: size - 1]
    if given is None or model.dispersion is None:
        if len(rows):
            description["dispersion slopes"] = (
                "Normal(mean=0, sd=1) on orthonormal columns (default)"
            )
        return rows, -0.5 * len(rows) * LOG_2PI
    names = model.dispersion.names
    if any(np.shape(value) not in ((), (len(names),)) for value in (given.mean, given.sd)):
        raise InputError(f"The dispersion's prior must cover {', '.join(names)}; check its length.")
    description[f"dispersion {', '.join(names)}"] = repr(given)
    rows = np.column_stack([dispersion.back, given.mean - dispersion.shift])
    rows /= np.reshape(given.sd, (-1, 1))
    log_volume = np.linalg.slogdet(rows[:, : len(rows)]).logabsdet
    return rows, float(log_volume) - 0.5 * len(rows) * LOG_2PI
