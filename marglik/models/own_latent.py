"""A model with unobservables that the user writes as one Python function."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.custom import Declaration
from marglik.models.latent import Latent, Values
from marglik.models.user_function import UserFunction, protected
from marglik.numerics.arrays import Floats


class LatentModel(Latent):
    """A model from the joint log density of its data and random effects.

    Parameters
    ----------
    log_density
        Returns log f(y, v), with every constant. Its arguments are named as the parameters and
        data that it needs. It is traced, so it must use NumPy and ``marglik.logpdf``, and
        ``np.where`` in place of an ``if`` on a parameter.
    parameters
        By name: a ``Parameter``, or ``(lower, upper)``, or None for any real number.
    data
        Further arguments by name.
    random
        The parameters to integrate out. Name the fixed effects too for REML.
    log_prior
        The log prior of the other parameters, for posterior draws and Bayes factors.
    simulate
        Takes ``rng`` too, and returns a dict of new data, drawn with new effects.
    report
        Returns a dict of derived quantities, which fits show with standard errors.

    Examples
    --------
    >>> import marglik as ml
    >>> def log_density(mu, tau, sigma, u, y):
    ...     return ml.logpdf.normal(u, mu, tau).sum() + ml.logpdf.normal(y, u, sigma).sum()
    >>> parameters = {"mu": None, "tau": (0, None), "sigma": (0, None), "u": ml.Parameter(shape=3)}
    >>> y = [[1.0, 5.0, 9.0], [3.0, 7.0, 11.0]]
    >>> model = ml.LatentModel(log_density, parameters, {"y": y}, random=["u", "mu"])
    >>> (ml.fit(model).parameters["estimate"][["tau", "sigma"]] ** 2).round(3).tolist()
    [15.0, 2.0]
    """

    def __init__(
        self,
        log_density: Callable[..., Any],
        parameters: Mapping[str, Declaration],
        data: Mapping[str, Any] | None = None,
        *,
        random: str | Collection[str] = (),
        log_prior: Callable[..., float] | None = None,
        simulate: Callable[..., Mapping[str, Any]] | None = None,
        report: Callable[..., Mapping[str, Any]] | None = None,
    ) -> None:
        #: The arguments but for the data; a saved file makes the model from them.
        self.arguments = {
            k: v for k, v in locals().items() if k not in ("self", "data", "__class__")
        }
        super().__init__(parameters, random)
        given = {} if data is None else data
        self.data = {name: protected(given[name]) for name in given}
        if both := [name for name in self.spans if name in self.data]:
            raise InputError(f"{both[0]} is both a parameter and data; rename one.")
        roles: dict[str, Any] = {"log_density": log_density, "log_prior": log_prior}
        roles |= {"simulate": simulate, "report": report}
        #: The user's functions by their roles.
        self.functions = {
            role: UserFunction(
                role, function, [*self.spans, *["rng"] * (role == "simulate")], given
            )
            for role, function in roles.items()
            if function is not None or role == "log_density"
        }
        used = self.functions["log_density"].arguments
        if idle := [name for name in self.spans if name not in used]:
            raise InputError(f"log_density does not take the parameter {idle[0]}; add or drop it.")

    @property
    def label(self) -> str:
        return f"{self.functions['log_density'].name}({', '.join(self.spans)})"

    def log_density(self, values: Values) -> Any:
        return self._returned("log_density", values)

    def report(self, values: Values) -> Values:
        found = self._dict("report", values) if "report" in self.functions else {}
        if both := [name for name in found if name in self.spans]:
            raise InputError(f"report returns {both[0]}, which names a parameter; rename it.")
        return found

    def log_prior(self, values: Mapping[str, Floats], count: int) -> Floats:
        if "log_prior" not in self.functions:
            return super().log_prior(values, count)
        return self.functions["log_prior"](values, count)

    def simulated(self, values: Values, rng: np.random.Generator) -> Values:
        """New data, from the model's simulator at these values."""
        if "simulate" not in self.functions:
            raise InputError("This needs a simulator: give LatentModel a function as simulate=.")
        return self._dict("simulate", {**values, "rng": rng})

    def with_data(self, data: Mapping[str, Any]) -> Self:
        """The same model with some of its data replaced."""
        for name in data:
            if name not in self.data:
                raise unknown("data", name, self.data)
        return self.changed(data=self.data | {name: protected(data[name]) for name in data})

    def _dict(self, role: str, values: Values) -> Values:
        if not isinstance(found := self._returned(role, values), Mapping):
            raise InputError(f"{role} must return a dict by name, not {type(found).__name__}.")
        return found

    def _returned(self, role: str, values: Values) -> Any:
        own, known = self.functions[role], {**self.data, **values}
        try:
            with np.errstate(all="ignore"):
                found = own.function(**{n: known[n] for n in own.arguments if n in known})
        except (TypeError, ValueError, AttributeError) as error:
            if role == "simulate" or isinstance(error, InputError):
                raise
            raise InputError(
                f"{role} failed: {error}. It is traced, so on parameters it can use only NumPy, "
                "scipy.special and marglik.logpdf (not scipy.stats), and must build arrays with "
                "np.stack or np.concatenate."
            ) from error
        if found is None:
            raise InputError(f"{role} returned nothing; add a return statement.")
        return found

    def __repr__(self) -> str:
        return f"LatentModel({self.label}; random: {', '.join(self.random) or 'none'})"
