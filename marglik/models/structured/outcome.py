"""The response of a formula model on the general engine, given its predictors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator

from marglik.models.custom import Declaration
from marglik.models.joint import Joint
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.structured.predictor import Shown, scalar
from marglik.models.structured.terms import carried, correlated_draw
from marglik.models.traced_family import family_log_density, row_log_densities
from marglik.numerics.arrays import Floats

if TYPE_CHECKING:
    from marglik.models.structured.formula_latent import FormulaLatent


@dataclass(frozen=True, eq=False)
class Given:
    """What a response depends on in some rows; each array is plain or traced."""

    rows: Model
    values: Values
    etas: Sequence[Any]
    log_dispersion: Any

    @property
    def row_dispersions(self) -> Any:
        """The log dispersion of one response in each row, with weights that divide a variance."""
        counts, weights = self.rows.family.weights_count, self.rows.response.weights
        return self.log_dispersion - (0.0 if counts else 0.5) * np.log(weights)


class Outcome:
    """Rows that are independent given one predictor, from any family. Subclass it for others.

    It keeps no reference to a model, since copies of the model share it.
    """

    #: Those of its own parameters that are integrated out.
    random: tuple[str, ...] = ()
    #: Whether the mean's predictors must be linear in the engine's point.
    needs_linear: bool = False

    def latent(self, model: Model) -> "FormulaLatent":
        """The model as the general engine sees it."""
        from marglik.models.structured.formula_latent import FormulaLatent

        return FormulaLatent(model)

    def declared(self, model: Model) -> dict[str, Declaration]:
        """Its own parameters."""
        return {}

    def rough(self, model: Model, index: int) -> Floats:
        """A guess at one predictor in each row, to start from."""
        return model.family.rough_predictor(model.response)

    def shares(self, model: Model) -> Floats:
        """The weights of the design's rows, under which its moments were measured."""
        sizes = model.response.weights * model.response.trials
        return sizes / sizes.sum()

    def twin(self, twin: Model) -> Model:
        """The row-by-row model from which priors are resolved; it is a copy, free to change."""
        return twin

    def is_normal(self, model: Model) -> bool:
        """Whether its log density is quadratic in the predictor and its own random parameters."""
        return type(self) is Outcome and model.family.is_normal

    def log_density(self, given: Given) -> Any:
        """The sum over the rows, with every constant."""
        rows = given.rows
        return family_log_density(rows.family, rows.response, given.etas[0], given.log_dispersion)

    def splits(self) -> bool:
        """Whether it has ``weighted_log_density``, which quadrature by levels needs."""
        return type(self) is Outcome

    def weighted_log_density(self, given: Given, weights: Any) -> Any:
        """That sum, with each term times the weight of its row of the design."""
        rows = given.rows
        terms = row_log_densities(rows.family, rows.response, given.etas[0], given.log_dispersion)
        return (terms * weights).sum()

    def joint(self, latent: "FormulaLatent", traced: Joint) -> Joint:
        """h, from the part that was traced; the place to add a hand-written term."""
        return traced

    def shown(self, model: Model, values: Values) -> dict[str, Shown]:
        """Its variables in results."""
        return {}

    def log_prior(self, model: Model, values: Mapping[str, Floats]) -> Floats | float:
        """That of its parameters that are not random, with the batch as their first axis."""
        return 0.0

    def future(self, given: Given, latent: "FormulaLatent") -> Given:
        """What a further response depends on, given the data's own."""
        return given

    def draw(self, given: Given, rng: Generator, latent: "FormulaLatent | None") -> Floats:
        """One response for each row; ``latent`` is given if it is conditional on the data."""
        rows = given.rows
        eta = given.etas[0] if rows.family.link == "identity" else given.etas[0].clip(-600, 600)
        return rows.family.draw(
            eta, rows.response.trials, given.row_dispersions.clip(-600, 600), rng
        )


class SerialErrors(Outcome):
    """Normal errors that follow an AR(1) series in each group."""

    rho = "ar1_rho residual"

    def declared(self, model: Model) -> dict[str, Declaration]:
        return {self.rho: model.residual_series[1].declaration}

    def is_normal(self, model: Model) -> bool:
        return True

    def errors(self, given: Given) -> Any:
        """The standardised errors, in the order of the series' cells."""
        errors = (given.rows.response.y - given.etas[0]) * np.exp(-given.row_dispersions)
        return errors[np.argsort(given.rows.residual_series[0].grouping.codes)]

    def innovations(self, given: Given) -> Floats:
        """In each row, what the error before does not foretell, standardised."""
        (term, field), errors = given.rows.residual_series, self.errors(given)
        earlier, later, gaps = field.links
        share = field.correlation(given.values[self.rho], gaps)
        errors[later] = (errors[later] - share * errors[earlier]) / np.sqrt(1 - share**2)
        return np.asarray(errors[term.grouping.codes])

    def log_density(self, given: Given) -> Any:
        field = given.rows.residual_series[1]
        total = field.log_density(self.errors(given), given.values[self.rho])
        return total - given.row_dispersions.sum()

    def splits(self) -> bool:
        return True

    def weighted_log_density(self, given: Given, weights: Any) -> Any:
        term, field = given.rows.residual_series
        by_cell = weights[np.argsort(term.grouping.codes)]
        total = field.weighted_kernel(self.errors(given), given.values[self.rho], by_cell)
        return total - (given.row_dispersions * weights).sum()

    def shown(self, model: Model, values: Values) -> dict[str, Shown]:
        return scalar(self.rho, values, model.residual_series[1].shown)

    def draw(self, given: Given, rng: Generator, latent: "FormulaLatent | None") -> Floats:
        """If conditional, rows at new times carry on from the data's errors; others start anew."""
        term, rho = given.rows.residual_series[0], given.values[self.rho]
        errors, is_new = (
            correlated_draw(term, None, rho, rng),
            term.grouping.codes >= len(term.grouping),
        )
        if latent is not None and is_new.any():
            past = self.errors(latent.given(given.values))
            errors = np.where(is_new, correlated_draw(term, past, rho, rng), errors)
        return np.asarray(given.etas[0] + np.exp(given.row_dispersions) * errors)

    def future(self, given: Given, latent: "FormulaLatent") -> Given:
        term = given.rows.residual_series[0]
        is_new = term.grouping.codes >= len(term.grouping)
        mean, left = carried(term, self.errors(latent.given(given.values)), given.values[self.rho])
        eta = given.etas[0] + np.exp(given.row_dispersions) * mean * is_new
        logs = given.log_dispersion + 0.5 * np.log(np.where(is_new, left, 1.0))
        return replace(given, etas=[eta], log_dispersion=logs)
