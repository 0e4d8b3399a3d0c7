"""Families whose likelihood is no sum of terms in one predictor; the general engine fits them."""

from typing import Any, NoReturn

from marglik.errors import InputError
from marglik.models.families.base import Family


class WholeFamily(Family):
    """Its ``Response.y`` has several columns. Whatever works row by row refuses it by name."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"This is not available for the {self.name} family, which can be fitted, sampled, "
            "tested, predicted and simulated."
        )

    rows = shape_rows = data_term = rough_predictor = variance = draw = _tail = _refuse
