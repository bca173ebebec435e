"""The journal's rows as a table and as a plot."""

import io

import numpy as np

_FORMATS = {
    "pair": "d",
    "time": ".6f",
    "loss": ".6g",
    "mean_speed": ".6g",
    "max_speed": ".6g",
    "occluded": ".6g",
    "scene_cut": "d",
}
HEADER = f"{','.join(_FORMATS)}\n".encode()

_PANELS: dict[str, dict[str, str | None]] = {
    "loss": {"loss": None},
    "speed (pixels a frame)": {"max_speed": "largest", "mean_speed": "mean"},
    "occluded share": {"occluded": None},
}
_FEW = 50  # up to this many pairs, each gets a dot


def table_lines(rows: np.ndarray) -> bytes:
    """The lines of metrics.csv under its `HEADER`."""
    lines = (",".join(format(row[name], spec) for name, spec in _FORMATS.items()) for row in rows)
    return "".join(f"{line}\n" for line in lines).encode()


def plot(rows: np.ndarray) -> bytes:
    """A PNG of the loss, the speed and the occluded share. Scene cuts are lines across them."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 6), layout="constrained")
    cut, marker = rows["scene_cut"] > 0, "." if len(rows) <= _FEW else None
    panels = figure.subplots(len(_PANELS), sharex=True)
    for axes, (title, columns) in zip(panels, _PANELS.items(), strict=True):
        for column, label in columns.items():
            values = np.where(cut, np.nan, rows[column])
            axes.plot(rows["pair"], values, marker=marker, linewidth=1, label=label)
        if cut.any():
            across = axes.get_xaxis_transform()
            axes.vlines(rows["pair"][cut], 0, 1, colors="0.7", label="scene cut", transform=across)
        axes.set_ylabel(title)
        axes.set_ylim(bottom=min(0, axes.dataLim.y0))
        axes.grid(alpha=0.3)
    panels[1].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    panels[-1].set_xlabel("pair")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
