"""Draws of a ``CustomModel``, and their layout in a DataTree."""

from typing import TYPE_CHECKING, Any

import numpy as np

from marglik.interface.draws import require_storable
from marglik.models.custom import CustomModel
from marglik.numerics.arrays import Floats
from marglik.samplers import selection
from marglik.samplers.chains import Kept
from marglik.samplers.course import Course
from marglik.samplers.custom import CustomTarget

if TYPE_CHECKING:
    import xarray as xr


class CustomDraws:
    """Chains of a model's parameters on their own scale, as (chain, draw, entry)."""

    def __init__(self, model: CustomModel, chains: int, method: str, course: Course) -> None:
        draws, runner, self.layout = course.draws, course.runner, model.layout
        require_storable(chains, draws * (2 + len(self.layout.names)), ["fewer draws or chains"])
        target = CustomTarget.posterior(model)
        sampler = selection.tune(target, method, runner)
        starts = sampler.pilot.resample(chains, runner.generator())
        kept = Kept(chains, draws, starts.shape[1])
        course.run(sampler.kernel, starts, kept, kept.add)
        points, self.stats = kept.points, kept.stats
        whitened = sampler.kernel.target
        self.stats["lp"] -= whitened.log_jacobian
        self.values = target.values(whitened.parameters(np.concatenate(points))).reshape(
            points.shape
        )
        self.attrs: dict[str, Any] = {
            "formula": model.label,
            "family": model.how_run,
            "target": "posterior",
            "method": sampler.kernel.name,
            "reason": sampler.reason,
            "priors": model.prior_description,
            "notes": (),
        }

    @property
    def series(self) -> dict[str, Floats]:
        """Each entry's (chain, draw) values."""
        return dict(zip(self.layout.names, np.moveaxis(self.values, -1, 0), strict=True))

    def tree(self, attrs: dict[str, Any]) -> "xr.DataTree":
        """The draws as ArviZ reads them."""
        import xarray as xr

        def dataset(arrays: dict[str, Floats]) -> xr.Dataset:
            variables = {}
            for name, array in arrays.items():
                axes = ["chain", "draw", *(f"{name}_dim_{k}" for k in range(array.ndim - 2))]
                variables[name] = xr.DataArray(array, list(map(np.arange, array.shape)), axes)
            return xr.Dataset(variables)

        posterior = dataset(self.layout.split(self.values)).assign_attrs(attrs)
        tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": dataset(self.stats)})
        tree.attrs = attrs
        return tree
