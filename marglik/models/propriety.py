"""Refusing a prior under which the posterior would have no finite integral."""

import math
from dataclasses import replace

import numpy as np

from marglik.errors import InputError
from marglik.models.exact_fits import elemental_fits
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.priors import LogScaleDensity
from marglik.models.random_terms import RandomTerm
from marglik.models.row_likelihood import Likelihood
from marglik.models.separation import separating_names
from marglik.models.theta_prior import ThetaPrior
from marglik.numerics.arrays import Flags, Floats, Integers


def require_proper_posterior(likelihood: Likelihood, prior: JointPrior) -> None:
    """Raise InputError, naming the parameter, if the posterior is improper."""
    model = likelihood.model
    if names := separating_names(model, prior.flat_directions):
        raise InputError(
            f"The posterior is improper: the data are separated along {', '.join(names)}, where "
            "the prior is flat. Give these a proper prior, such as Normal(0, 2.5), or the default."
        )
    if prior.dispersion is None:
        return
    if model.family.dispersion == "sigma":
        _require_proper_sigma(likelihood, prior.dispersion, prior)
    elif not prior.dispersion.proper and not model.family.continuous:
        raise InputError(
            f"The posterior is improper: the {model.family.name} likelihood does not vanish as "
            f"its {model.family.dispersion} grows. Give it a proper prior, such as LogNormal(1, 3)."
        )


def _require_proper_sigma(
    likelihood: Likelihood, density: LogScaleDensity, prior: JointPrior
) -> None:
    model: Model = likelihood.model
    rows, flat = model.family.sample_size(model.response), len(prior.flat)
    mend = "give sigma2 a prior such as InverseGamma(2, 1), in the response's squared units"
    if not density.proper and rows <= flat + density.slope:
        raise InputError(
            f"The posterior is improper: {rows:g} row(s) are too few for an improper prior on "
            f"sigma. Use more rows, or {mend}."
        )
    if density.power < 0 or density.curvature:
        return  # These priors vanish at 0 faster than any likelihood grows.
    kept = np.delete(likelihood.matrix, model.design.aliased, axis=1)
    y = likelihood.rows.y - likelihood.offset
    basis = np.linalg.qr(kept).Q
    exact = np.linalg.norm(y - basis @ (y @ basis)) <= 1e-14 * np.linalg.norm(y)
    if exact and (rows > kept.shape[1] or not density.proper):
        raise InputError(
            f"The posterior is improper: the model fits {model.response_name} exactly, so sigma "
            f"runs to 0. Use fewer terms or a response that varies, or {mend}."
        )
    if model.family.has_many_modes and not model.design.aliased and _spikes(model, prior, density):
        raise InputError(
            f"The posterior is improper: the model fits so many values of {model.response_name} "
            f"exactly that sigma runs to 0. Use more degrees of freedom, or {mend}."
        )


def _spikes(model: Model, prior: JointPrior, density: LogScaleDensity) -> bool:
    """Whether, about some plane through the data, the mass fails to vanish as a power of σ.

    Each row off the plane gives the power of its tail, and so does a scaled prior off its centre.
    """
    design, (y, _, weights, _) = model.design, model.response
    back = np.linalg.inv(design.root)
    fits, sizes = elemental_fits(design.mapped(back).T, y - design.offset)
    powers = model.family.tail_power * ((sizes > 0) @ weights) - weights.sum() + len(back)
    for block in (block for block in prior.blocks if block.scaled):
        root = block.root @ back
        rounding = 1e-10 * np.abs(root).sum(axis=1) * np.abs(y).max()
        is_central = (np.abs(fits @ root.T - block.center) <= rounding).all(axis=1)
        powers += np.where(is_central, -len(root), block.df)
    return bool(powers.min() + density.slope <= 0)


def require_proper_mixed_posterior(model: Model, prior: JointPrior, theta: ThetaPrior) -> None:
    """The same for a model with random effects or a dispersion formula."""
    has_own = model.priors.dispersion is None and prior.dispersion is not None
    require_proper_posterior(
        Likelihood(model), prior if has_own else replace(prior, dispersion=None)
    )
    compiled = theta.compiled
    for term, (width, _, column, levels, _, _) in zip(model.random, compiled.terms, strict=True):
        rows, group = compiled.scales[column : column + width], term.grouping.name
        rise = width * max(LogScaleDensity(*row[:7]).final_slope for row in rows)
        needed = math.floor(max(rise, -width - len(prior.flat))) + 1
        # With a proper prior and a continuous response there are always enough.
        doubtful = needed > (0 if model.family.continuous else -len(prior.flat))
        if doubtful and (spare := spare_levels(model, term, prior.flat_directions)) < needed:
            mend = "Under these priors the posterior is improper; use proper ones."
            raise too_few_levels(group, spare, needed, mend)
        is_loose = has_own and not compiled.level.proper and compiled.level.slope <= 0
        has_sigma = model.family.dispersion == "sigma"
        if has_sigma and is_loose and width * levels >= len(model.rows) and not rows[:, 7].any():
            raise InputError(
                f"The posterior is improper: the effects of {group} can fit every row, so sigma "
                "can run to 0. Give it a proper prior, such as HalfNormal in the response's units."
            )


def one_sided(model: Model, codes: Integers) -> Flags:
    """For each level of these rows' codes: are its responses all successes, failures or zeros?"""
    rows, count = model.family.rows(model.response), int(codes.max()) + 1
    own = codes[rows.source]
    return np.abs(np.bincount(own, model.family.escape(rows), count)) == np.bincount(
        own, None, count
    )


def spare_levels(model: Model, term: RandomTerm, directions: Floats) -> int:
    """The levels that can show a term's variance, less the coefficients that compete with them.

    A one-sided level shows none. The coefficients are those along the columns of ``directions``;
    the least over the term's columns is given.
    """
    count, codes = len(term.grouping), term.grouping.codes
    source = np.flatnonzero(~one_sided(model, codes)[codes] & (model.response.trials > 0))
    codes = codes[source]
    whitened = directions @ np.linalg.inv(np.linalg.qr(model.design.moments @ directions, mode="r"))
    fixed, spare = (model.design.matrix[source] @ whitened).T, []
    for column in term.design.matrix[source].T:
        sizes = np.bincount(codes, column**2, count)
        slopes = [np.bincount(codes, column * x, count) / (sizes + 1e-300) for x in fixed]
        rest = fixed - np.reshape(slopes, (-1, count))[:, codes] * column
        absorbed = np.linalg.eigvalsh(rest @ rest.T) <= 1e-12 * len(source)
        spare.append(np.count_nonzero(sizes) - np.count_nonzero(absorbed))
    return int(min(spare))


def too_few_levels(group: str, spare: int, needed: int, mend: str) -> InputError:
    """The error for a variance that the data cannot bound from above."""
    return InputError(
        f"{group} has too few levels: beyond those that the fixed effects use up, "
        f"{max(spare, 0)} can show its variance, and it takes {needed}. {mend}"
    )
