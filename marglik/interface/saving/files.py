"""``save`` and ``load``."""

import json
import os
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from marglik.errors import InputError
from marglik.interface.fit_results import Fit
from marglik.interface.latent_fit import LatentFit
from marglik.interface.mass_point_fit import MassPointFit
from marglik.interface.report import VERSION
from marglik.interface.sampled import Draws
from marglik.interface.saving import fits, models
from marglik.interface.saving.values import Reader, Writer, public_classes
from marglik.models.expressions import Functions

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 1
_GROUP = "marglik"
# The results that are nothing but their fields. Each has a fixture in tests/data/saved.
_PLAIN = [
    "BayesFactor",
    "Evidence",
    "ModelComparison",
    "Sensitivity",
    "Bootstrap",
    "ParameterDraws",
    "Anova",
    "BootstrapTest",
    "LaplaceCheck",
]


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a fit, draws or a Bayes factor to one netCDF file, which ``load`` reads.

    A file of that name is replaced, but only once the new one is whole. The file of a fit, or of
    ``Draws(model, tree)``, holds the columns of the data that the model uses.

    Raises
    ------
    InputError
        If a file cannot hold this result, or cannot be written there.
    """
    import xarray as xr

    kind, record, draws = _taken_apart(result)
    writer = Writer()
    contents = json.dumps(writer.named(record), allow_nan=False)
    vectors = {name: (f"{name}_at", vector) for name, vector in writer.vectors().items()}
    about = {"format": FORMAT, "kind": kind, "written_by": VERSION, "contents": contents}
    about["crc32"] = zlib.crc32(contents.encode())
    tree = xr.DataTree() if draws is None else draws.copy()
    tree[_GROUP] = xr.DataTree(xr.Dataset(vectors, attrs=about))
    checked = {name: {"zlib": True, "complevel": 1, "fletcher32": True} for name in vectors}
    target = Path(path).expanduser().resolve()
    try:
        with TemporaryDirectory(prefix=".marglik-", dir=target.parent) as folder:
            draft = Path(folder) / "draft.nc"
            tree.to_netcdf(draft, engine="h5netcdf", encoding={f"/{_GROUP}": checked})
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot write {path}: {_cause(error)}.") from error


def load(path: str | os.PathLike[str], *, functions: Functions | None = None) -> Any:
    """The result that ``save`` wrote. No code in a file is ever run.

    Parameters
    ----------
    functions
        The Python functions that its model was given, by the names that they had.

    Raises
    ------
    InputError
        If the file is damaged, is not marglik's, or is of a later format.
    """
    import xarray as xr

    try:
        with Path(path).expanduser().open("rb") as file:
            tree = xr.load_datatree(file, engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or is not a netCDF file"
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if _GROUP not in tree.children:
        if tree.attrs.get("inference_library") == "marglik":
            return tree
        raise InputError(f"{path} was not written by marglik; try arviz.from_netcdf.")
    own = tree[_GROUP]
    try:
        if own.attrs["format"] > FORMAT:
            raise InputError(
                f"{path} was written by marglik {own.attrs['written_by']} in format "
                f"{own.attrs['format']}, and this version reads up to {FORMAT}. Upgrade marglik."
            )
        if zlib.crc32(own.attrs["contents"].encode()) != own.attrs["crc32"]:
            raise ValueError("wrong checksum")
        reader = Reader({str(k): v.to_numpy() for k, v in own.data_vars.items()}, functions or {})
        record = reader.named(json.loads(own.attrs["contents"]))
        return _put_together(own.attrs["kind"], record, tree.drop_nodes(_GROUP))
    except InputError:
        raise
    except np.linalg.LinAlgError as error:
        raise InputError(
            f"The model of {path} cannot be evaluated at its estimates. Pass the functions "
            "that it had."
        ) from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path}: it is damaged, or needs a later marglik ({error!r:.200})."
        ) from error


def _taken_apart(result: Any) -> tuple[str, dict[str, Any], "xr.DataTree | None"]:
    """A result's kind, its record, and its groups for ArviZ."""
    import xarray as xr

    if isinstance(result, Fit):
        return "fit", fits.record_of(result), None
    if isinstance(result, LatentFit):
        return "joint_fit", fits.joint_record_of(result), None
    if isinstance(result, MassPointFit):
        return "mass_point_fit", fits.mass_record_of(result), None
    if isinstance(result, Draws):
        return "draws", {"model": models.record_of(result.model)}, result.tree
    if isinstance(result, xr.DataTree):
        return "tree", {}, result
    if type(result) in map(public_classes().get, _PLAIN):
        return "result", {"result": result}, None
    raise InputError(
        f"Cannot save a {type(result).__name__}. save(result, path) takes a fit, what sample "
        f"returns, Draws, or one of {', '.join(_PLAIN)}."
    )


def _put_together(kind: str, record: dict[str, Any], tree: "xr.DataTree") -> Any:
    if kind == "fit":
        return fits.fit_from(record)
    if kind == "joint_fit":
        return fits.joint_fit_from(record)
    if kind == "mass_point_fit":
        return fits.mass_fit_from(record)
    if kind == "draws":
        return Draws(models.model_from(record["model"]), tree)
    return tree if kind == "tree" else record["result"]


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).rstrip(".")
