"""The cloud with its Gaussian, as snapshots and as an animation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._flow.api import Flow
from .._inputs import as_count
from .._results import InputError
from .canvas import canvas, legend

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 8
_MOST_POINTS = 5000


class _Scene:
    """One or two coordinates of a flow of particles, and of the mean field if there is one."""

    def __init__(
        self,
        flow: Flow,
        mean_field: Flow | None,
        coordinates: Sequence[int],
        names: Sequence[str] | None,
    ):
        if not isinstance(flow, Flow) or flow.shape is None or flow.shape.ndim != 2:
            raise InputError("`flow` must be one result of solve_particles.")
        dim, self.ts = flow.mean.shape[-1], np.asarray(flow.ts)
        shown = [0] if dim == 1 else [as_count(k, "coordinates", 0) for k in coordinates]
        if dim > 1 and (len(shown) != 2 or len(set(shown)) != 2 or max(shown) >= dim):
            raise InputError(f"`coordinates` must be two different indices below d = {dim}.")
        if names is not None and len(names) != dim:
            raise InputError(f"`names` must have d = {dim} entries, not {len(names)}.")
        self.names = [f"x{k}" if names is None else str(names[k]) for k in shown]
        flows = {"the cloud's Gaussian": flow}
        if mean_field is not None:
            same = isinstance(mean_field, Flow) and mean_field.mean.shape == flow.mean.shape
            if not (same and np.array_equal(mean_field.ts, self.ts)):
                raise InputError("`mean_field` must be a flow of the same dimension and times.")
            flows["mean field"] = mean_field
        self.laws = {
            label: (np.asarray(f.mean)[:, shown], np.asarray(f.cov)[:, shown][:, :, shown])
            for label, f in flows.items()
        }
        self.mean, self.root = np.asarray(flow.mean)[:, shown], np.asarray(flow.root)[:, shown]
        self.shape = np.asarray(flow.shape)
        if not np.isfinite(self.mean).all():
            raise InputError("`flow` failed, and holds nothing to draw.")

    def points(self, k: int) -> np.ndarray:
        return self.mean[k] + self.shape @ self.root[k].T

    def limits(self, frames: Sequence[int]) -> np.ndarray:
        """The least and greatest value of each coordinate over these frames."""
        reach = [self.points(k) for k in frames]
        for mean, cov in self.laws.values():
            sd = np.sqrt(np.diagonal(cov[frames], axis1=1, axis2=2))
            reach += [mean[frames] - 2.6 * sd, mean[frames] + 2.6 * sd]
        low, high = np.min([x.min(0) for x in reach], 0), np.max([x.max(0) for x in reach], 0)
        return np.stack([low - (high - low) / 20, high + (high - low) / 20], axis=1)

    def draw(self, axes: "Axes", k: int, limits: np.ndarray) -> None:
        points = self.points(k)
        some = points[:: -(-len(points) // _MOST_POINTS)]
        if len(limits) == 1:
            bins = min(60, max(4, int(len(points) ** 0.5)))
            axes.hist(points[:, 0], bins, density=True, alpha=0.35, label="particles")
            axes.plot(some[:, 0], np.zeros(len(some)), "|", color="C0")
        else:
            size = float(np.clip(1500 / len(some), 2, 14))
            axes.scatter(*some.T, s=size, alpha=0.7, linewidths=0, label="particles")
        for (label, (mean, cov)), style in zip(self.laws.items(), ("C1-", "k--"), strict=False):
            axes.plot(*_outline(mean[k], cov[k]), style, linewidth=1.2, label=label)
        axes.set(xlim=limits[0], title=f"t = {self.ts[k]:.3g}".replace("inf", "∞"))
        axes.set_xlabel(self.names[0], parse_math=False)
        axes.set_ylabel(self.names[1] if len(limits) == 2 else "density", parse_math=False)
        if len(limits) == 2:
            axes.set_ylim(*limits[1])


def _outline(mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """A density's graph, or the ellipses at one and two sds, as rows x and y."""
    if len(mean) == 1:
        z, sd = np.linspace(-4, 4, 161), np.sqrt(cov[0, 0])
        return np.array([mean[0] + sd * z, np.exp(-(z**2) / 2) / (sd * np.sqrt(2 * np.pi))])
    angle = np.append(np.linspace(0, 2 * np.pi, 121), np.nan)
    variances, directions = np.linalg.eigh(cov)
    ring = (directions * np.sqrt(abs(variances))) @ np.array([np.cos(angle), np.sin(angle)])
    return mean[:, None] + np.concatenate([ring, 2 * ring], axis=1)


def plot_cloud(
    flow: Flow,
    mean_field: Flow | None = None,
    *,
    coordinates: Sequence[int] = (0, 1),
    names: Sequence[str] | None = None,
    title: str | None = None,
) -> "Figure":
    """A figure of the particles at up to eight of `flow`'s times, with their Gaussian.

    It shows two `coordinates`, with ellipses at one and two sds; in d = 1, a histogram and the
    density. `mean_field` is a result of `solve_moments` at the same times.

    >>> flow = gs.solve_particles(gs.cosine_example(0.1), [[1.0], [2.0], [4.0]], [0.0, jnp.inf])
    >>> gs.plot_cloud(flow).savefig("cloud.png")
    """
    scene = _Scene(flow, mean_field, coordinates, names)
    count = min(len(scene.ts), _MOST_PANELS)
    frames = np.linspace(0, len(scene.ts) - 1, count).round().astype(int).tolist()
    rows = 1 if count <= 4 else 2
    figure, panels = canvas(-(-count // rows), title, rows)
    # A cloud that shrinks to a dot is shown at its own scale instead.
    whole, own = scene.limits(frames), [scene.limits([k]) for k in frames]
    shared = all((np.diff(whole) < 8 * np.diff(limits)).all() for limits in own)
    for axes, k, limits in zip(panels, frames, own, strict=False):
        scene.draw(axes, k, whole if shared else limits)
        if not axes.get_subplotspec().is_first_col():  # pyright: ignore[reportOptionalMemberAccess]
            axes.set_ylabel("")
    for axes in panels[count:]:
        axes.remove()
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False)
    return figure


def animate_cloud(
    flow: Flow,
    mean_field: Flow | None = None,
    *,
    coordinates: Sequence[int] = (0, 1),
    names: Sequence[str] | None = None,
    title: str | None = None,
) -> "FuncAnimation":
    """`plot_cloud` as a matplotlib animation, with one frame for each of `flow`'s times.

    Use its `.save("cloud.gif", writer="pillow")`, or `.to_jshtml()` in a notebook.

    >>> flow = gs.solve_particles(gs.cosine_example(0.1), [[1.0], [2.0], [4.0]], [0.0, jnp.inf])
    >>> gs.animate_cloud(flow).save("cloud.gif", writer="pillow")
    """
    from matplotlib.animation import FuncAnimation

    scene = _Scene(flow, mean_field, coordinates, names)
    figure, (axes,) = canvas(1, title)
    limits = scene.limits(list(range(len(scene.ts))))

    def frame(k: int) -> list:
        axes.clear()
        scene.draw(axes, k, limits)
        legend(axes, loc="upper right")
        return []

    return FuncAnimation(figure, frame, len(scene.ts), interval=100)
