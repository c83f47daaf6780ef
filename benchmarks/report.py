"""The tables, the figures and the worst gaps, from a run's records."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

KEY = ["case", "scale", "mode"]
COLUMNS = [*KEY, "axis", "size", "power", "cold_s", "warm_s", "peak_gib", "error", "peer_ratio"]
# The most that each mode should cost for one problem, in eager calls.
ALLOWED = {"jit": 1.0, "vmap": 1.0, "grad": 5.0}
IMPORT_ALLOWED = 1.2
# The seconds that an eager call may spend on its arguments.
DISPATCH = 1e-3
# Timings this close, or this short, are noise.
MARGIN, FLOOR = 1.2, 2e-4
MARKERS = {"eager": "o", "jit": "s", "vmap": "^", "grad": "x"}


def merged(records, folder):
    """Store the records over those of earlier runs, and return them all."""
    file, table = folder / "results.csv", pd.DataFrame(records, columns=COLUMNS)
    if file.exists():
        table = pd.concat([pd.read_csv(file), table]).drop_duplicates(KEY, keep="last")
    table.to_csv(file, index=False)
    table.to_json(folder / "results.json", orient="records", indent=1)
    return pd.read_csv(file)


def gaps(table):
    """Each cost that is out of line, the worst first. `factor` is the cost over its allowance."""
    rows, found = {(r.case, r.scale, r.mode): r for r in table.itertuples()}, []
    for r in rows.values():
        if not r.warm_s > FLOOR:
            continue
        here = []
        if r.mode in ALLOWED and (eager := rows.get((r.case, r.scale, "eager"))):
            ratio = r.warm_s / eager.warm_s
            here.append((ratio / ALLOWED[r.mode], f"{ratio:.1f}× the eager call"))
        if r.mode == "eager" and (jit := rows.get((r.case, r.scale, "jit"))):
            ratio = r.warm_s / (jit.warm_s + DISPATCH)
            here.append((ratio, f"{r.warm_s / jit.warm_s:.1f}× the jitted call"))
        if r.scale == "large" and (usual := rows.get((r.case, "usual", r.mode))):
            power = np.log10(r.warm_s / usual.warm_s)
            growth = f"grows as {r.axis}^{power:.2f}, where {r.axis}^{r.power:g} would do"
            here.append((10 ** (power - r.power), growth))
        if r.peer_ratio > 0:
            allowed = IMPORT_ALLOWED if r.mode == "import" else 1.0
            here.append((1 / r.peer_ratio / allowed, f"{1 / r.peer_ratio:.1f}× the peer"))
        found += [(r.case, r.scale, r.mode, r.warm_s, *gap) for gap in here if gap[0] > MARGIN]
    listed = pd.DataFrame(found, columns=[*KEY, "warm_s", "factor", "gap"])
    return listed.sort_values("factor", ascending=False)


def _dots(path, panels):
    """One row for each case, and one panel for each table, whose columns are its series."""
    names = next(iter(panels.values())).index
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(names)), dpi=110, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, values) in zip(row, panels.items(), strict=True):
        for series in values:
            marker = MARKERS.get(series, "o")
            axes.semilogx(values[series].reindex(names), names, marker, ms=4, label=series)
        axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.25)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    figure.savefig(path)


def draw(table, folder):
    """functions.png has each mode at the usual size, and commands.png each subcommand's sizes."""
    times = {"warm_s": "warm, seconds a problem", "cold_s": "first call, seconds"}
    runs = {"warm_s": "second run, seconds", "cold_s": "first run, seconds", "peak_gib": "peak GiB"}
    usual = table[table["mode"].isin(MARKERS) & (table.scale == "usual")]
    for name, part, series, labels in (
        ("functions", usual, "mode", times),
        ("commands", table[table["mode"] == "command"], "scale", runs),
    ):
        order = part.groupby("case").warm_s.min().sort_values().index
        wide = part.pivot(index="case", columns=series, values=list(labels)).reindex(order)
        if not wide.empty:
            _dots(folder / f"{name}.png", {label: wide[key] for key, label in labels.items()})
