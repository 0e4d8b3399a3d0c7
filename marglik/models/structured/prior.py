"""The prior of a formula model on the general engine, from the same parts as any model's."""

import copy
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.special import betaln, xlogy

from marglik.models import logpdf, priors
from marglik.models.custom import Parameter
from marglik.models.families import find_family
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.prior_resolution import resolve_prior
from marglik.models.propriety import require_proper_mixed_posterior
from marglik.models.structured.predictor import Predictor
from marglik.models.theta import CompiledTheta, log_theta_prior
from marglik.models.theta_prior import ThetaPrior, resolve_theta_prior
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit

if TYPE_CHECKING:
    from marglik.models.structured.formula_latent import FormulaLatent

# For degrees of freedom less 1 (after Juárez and Steel 2010).
DF_PRIOR = priors.Gamma(2.0, 0.1)
_NO_COEFFICIENTS = JointPrior(0, (), 0.0, None)


@jit
def _theta_priors(prior: CompiledTheta, thetas: Floats, roots: Floats, out: Floats) -> None:
    for i in range(len(thetas)):
        out[0, i], out[1, i] = log_theta_prior(prior, thetas[i], roots)


class FormulaPrior:
    """A density of the values that are not random, on the scales that they are declared on.

    Attributes
    ----------
    twins, joints
        For each predictor of the mean: a row-by-row model, and its ``resolve_prior``.
    description
        Each prior as results print it.
    """

    def __init__(self, latent: "FormulaLatent", joints: Sequence[JointPrior] | None = None) -> None:
        self.model, self.scale, self.dispersion = latent.model, latent.scale, latent.dispersion
        self.twins = [mean.twin() for mean in latent.means]
        self.joints = list(joints or map(resolve_prior, self.twins))
        self.description: dict[str, str] = {}
        self._parts: list[tuple[Predictor, JointPrior | None, ThetaPrior]] = []
        for each in latent.predictors:
            twin, joint = each.twin(), None
            if not each.role:
                joint = self.joints[latent.means.index(each)]
            if each is not latent.means[0]:  # The first has the dispersion's prior.
                twin.dispersion = None
                joint = joint and replace(joint, dispersion=joint.dispersion and _FLAT)
            if each.role:  # Effects on a log scale get the defaults of a log link.
                twin.family = find_family("poisson", None)
            theta = resolve_theta_prior(twin, joint or _NO_COEFFICIENTS)
            texts = {**(joint.description if joint else {}), **theta.description}
            if each.is_centred and each.names:
                texts[each.role] = "Normal(mean=0, sd=1) on orthonormal columns (default)"
            self.description |= texts
            self._parts.append((each, joint, theta))
        self._ranges = _ranges(latent, self.description)
        self._dfs = list(
            {effects.df: 0 for effects in latent.effects if effects.df in latent.spans}
        )
        self.description |= dict.fromkeys(self._dfs, f"1 + {DF_PRIOR!r} (default)")

    def require_proper_posterior(self) -> None:
        """Raise InputError if the posterior has no finite integral; for row families only."""
        require_proper_mixed_posterior(self.twins[0], self.joints[0], self._parts[0][2])

    def improper_scales(self) -> dict[str, priors.LogScaleDensity]:
        """The improper priors of the effects' standard deviations, by name."""
        found = {
            "sd {} {}".format(*effect): priors.LogScaleDensity(*row[:7])
            for each, _, theta in self._parts
            for effect, row in zip(_effects_of(each), theta.compiled.scales, strict=True)
        }
        return {name: density for name, density in found.items() if not density.proper}

    def widened(self, effects: Set[tuple[str, str]], factor: float) -> Self:
        """With the scale of the prior multiplied for these groups' and columns' effects."""
        other = copy.copy(self)
        other._parts = []
        for each, joint, theta in self._parts:
            scales = theta.compiled.scales.copy()
            for row in np.flatnonzero([effect in effects for effect in _effects_of(each)]):
                scales[row, :7] = priors.LogScaleDensity(*scales[row, :7]).shifted(np.log(factor))
            wider = replace(theta, compiled=theta.compiled._replace(scales=scales))
            other._parts.append((each, joint, wider))
        return other

    def __call__(self, values: Mapping[str, Floats], count: int) -> Floats:
        return self.with_scale(values, count)[0]

    def with_scale(self, values: Mapping[str, Floats], count: int) -> tuple[Floats, Floats]:
        """The log prior, and the log scale of the first mean's coefficients' prior."""
        total, log_scales = np.zeros(count), []
        for index, (each, joint, theta) in enumerate(self._parts):
            columns = []
            for effects in each.effects:
                logs, partials = np.log(values[effects.sds]), values.get(effects.partials)
                columns += [logs] if partials is None else [logs, np.arctanh(partials)]
                total -= logs.sum(axis=1)
                total -= 0.0 if partials is None else np.log1p(-(partials**2)).sum(axis=1)
            own = np.zeros((count, 1))
            if not index:
                own, log_jacobian = self._dispersion(values, theta, count)
                total += log_jacobian
            out, roots = np.zeros((2, count)), np.zeros(theta.compiled.to_standard.shape)
            _theta_priors(theta.compiled, np.hstack([*columns, own]), roots, out)
            total += out[0]
            log_scales.append(out[1])
            coef = values.get(each.coef, np.zeros((count, 0)))
            if joint is not None:
                alone = replace(joint, dispersion=_FLAT)
                total += alone.log_density(np.column_stack([coef, out[1]]))
            elif each.is_centred and each.names:
                root = np.linalg.inv(each.basis())
                total += logpdf.normal(coef @ root.T).sum(axis=1) + np.linalg.slogdet(root)[1]
        for name, (lower, upper, eta) in self._ranges.items():
            share = (values[name] - lower) / (upper - lower)
            total += xlogy(eta - 1, share * (1 - share)) - betaln(eta, eta) - np.log(upper - lower)
        for name in self._dfs:
            total += logpdf.gamma(values[name] - 1, DF_PRIOR.shape, DF_PRIOR.rate)
        return total, log_scales[0]

    def _dispersion(
        self, values: Mapping[str, Floats], theta: ThetaPrior, count: int
    ) -> tuple[Floats, Floats | float]:
        """θ's last coordinates, and their log Jacobian."""
        back, shift, level = theta.dispersion
        if self.scale:
            logs = np.log(values[self.scale])
            return logs[:, None], -logs
        coef, size = values.get(self.dispersion.coef, np.zeros((count, 0))), len(back)
        own = np.full((count, back.shape[1]), level)
        own[:, :size] = np.linalg.solve(back[:, :size], (coef - shift).T).T
        return own, -float(np.linalg.slogdet(back[:, :size])[1])


_FLAT = priors.LogScaleDensity()


def _effects_of(predictor: Predictor) -> list[tuple[str, str]]:
    return [(each.term.group, name) for each in predictor.effects for name in each.term.names]


def _ranges(
    latent: "FormulaLatent", description: dict[str, str]
) -> dict[str, tuple[float, float, float]]:
    """Each rho's bounds and shape: an LKJ prior is a symmetric beta, stretched over the range."""
    model: Model = latent.model
    groups = {effects.rho: effects.term.group for effects in latent.effects}
    found = {}
    for name, group in (groups | {"ar1_rho residual": "residual"}).items():
        if name in latent.spans and isinstance(own := latent.declared[name], Parameter):
            lower, upper = (float(np.asarray(end)) for end in (own.lower, own.upper))
            given = model.effect_priors.correlations.get(group)
            found[name] = lower, upper, given.eta if given else 1.0
            law = repr(given) if given else "Uniform"
            description[name] = (
                f"{law} on ({lower:.4g}, {upper:.4g}){'' if given else ' (default)'}"
            )
    return found
