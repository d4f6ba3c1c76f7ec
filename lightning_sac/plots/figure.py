"""Figures without pyplot, so that the user's backend and open figures are left alone."""

from io import BytesIO
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

AS_IT_IS: dict[str, Any] = {"parse_math": False, "usetex": False}
"""The properties of a text that shows a name. matplotlib would read `$a^$` as a formula."""


class Plot(Figure):
    """A matplotlib figure that a notebook shows whether or not pyplot was imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := BytesIO(), format="png")
        return picture.getvalue()


def panels(count: int, width: float, height: float) -> tuple[Plot, list[Any]]:
    """A figure of so many inches, and its axes from left to right."""
    figure = Plot((width, height), dpi=100, layout="constrained")
    FigureCanvasAgg(figure)
    (row,) = figure.subplots(1, count, squeeze=False)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(row)
