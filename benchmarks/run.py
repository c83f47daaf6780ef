"""Run every benchmark, store the results, draw them, and list the worst gaps.

The parts are `functions`, `commands`, `imports` and `races`; `interfaces` is the first three. Any
other word selects the cases whose names hold it. A run of some cases keeps the others' results.

The quick size measures each function in every mode at its usual size, and eagerly at ten times
that; each subcommand at its small size and at ten times the usual; and a case of each race. The
full size measures everything at all three sizes, with more variants and the whole of each race.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import functions
import programs
from cases import CASES, uncovered

RESULTS = Path(__file__).resolve().parent / "results"
INTERFACES = ("functions", "commands", "imports")
SCALES = ("small", "usual", "large")


def alone(*call):
    """Call a function in a new process, which has compiled nothing and has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(*call).result()


def tasks(quick, seed, folder):
    """The part, name, scale and measurement of everything at this size."""
    for name, case in CASES.items():
        plan = dict.fromkeys(SCALES, case.modes)
        if quick:
            plan = {"usual": case.modes, "large": case.modes[:1]} if case.quick else {}
        for scale, modes in plan.items():
            measure = partial(alone, functions.measure, name, scale, modes, seed)
            yield "functions", name, scale, measure
    for name in programs.COMMANDS:
        for scale in ("small", "large") if quick else SCALES:
            yield "commands", f"gsvgd {name}", scale, partial(programs.command, name, scale, seed)
    yield "imports", "imports", "usual", partial(programs.imports, folder, 3 if quick else 10)
    for name in programs.RACES:
        yield "races", f"race {name}", "usual", partial(programs.race, name, quick, folder)


def selected(part, name, words):
    parts = [part, "interfaces"] if part in INTERFACES else [part]
    return not words or any(word in parts or word in name for word in words)


def attempt(task):
    """A task's records, or None if it fails: one failure must not cost the rest of the run."""
    (_, name, scale, measure), start = task, time.perf_counter()
    try:
        records = [{"case": name, "scale": scale} | record for record in measure()]
    except Exception as error:
        print(f"FAILED {name}, {scale}: {error!r}", file=sys.stderr, flush=True)
        return None
    print(f"{time.perf_counter() - start:6.1f} s  {name}, {scale}", flush=True)
    return records


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", help="default: everything")
    add("--size", choices=("quick", "full"), default="quick")
    add("--jobs", type=int, default=1, help="cases at once; above 1 is sooner done, and noisier")
    add("--seed", type=int, default=8191, help="of the inputs")
    add("--out", type=Path, help="default: benchmarks/results/SIZE")
    add("--list", action="store_true", help="print the selected cases, and stop")
    args = parser.parse_args()
    folder = (args.out or RESULTS / args.size).resolve()
    everything = list(tasks(args.size == "quick", args.seed, folder))
    if missing := uncovered():
        sys.exit(f"cases.py has no case for {', '.join(missing)}.")
    for word in args.words:
        if not any(selected(*task[:2], [word]) for task in everything):
            sys.exit(f"{word!r} selects no case; --list names them.")
    chosen = [task for task in everything if selected(*task[:2], args.words)]
    if args.list:
        print("\n".join(dict.fromkeys(f"{part:11}{name}" for part, name, *_ in chosen)))
        return 0

    import report

    folder.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(["diffrax", "scipy.stats", "pytest"])
    # A first call must compile.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    failures, table = 0, report.merged([], folder)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GSVGD_BENCH_SCRATCH"] = scratch
        # Imports and races compare whole processes, so they get the machine to themselves.
        shared = [task for task in chosen if task[0] in ("functions", "commands")]
        for group, jobs in ((shared, args.jobs), (chosen[len(shared) :], 1)):
            with ThreadPoolExecutor(jobs) as pool:
                for records in pool.map(attempt, group):
                    failures += records is None
                    table = report.merged(records or [], folder)
    report.draw(table, folder)
    gaps = report.gaps(table)
    gaps.to_csv(folder / "gaps.csv", index=False)
    for title, part in (("Results", table.drop(columns="power")), ("Worst gaps", gaps.head(20))):
        text = part.to_string(index=False, na_rep="", float_format="{:.3g}".format)
        print(f"\n{title}\n\n{'None.' if part.empty else text}")
    print(f"\nFiles: {folder}" + (f"\n{failures} failed; see above." if failures else ""))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
