"""The benchmarks that are whole programs: the subcommands, the imports and the races with peers."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from cases import table
from truths import logistic_residual

# For each subcommand: what grows, its flags, and its small and usual sizes.
COMMANDS = {
    "study": ("replicates", "--sizes 8 64 512 --replicates {}", 10, 1000),
    "fit": ("rows", "{}.csv --formula y~. --json", 50, 3000),
    "constants": ("R", "--epsilon 0.17 --R {}", 0.1, 1.0),
    "reproduce": ("repetitions", "--epsilon 0.17 --claims {}", 0.1, 1.0),
}
# `--size full` has about ten times the repetitions.
CLAIMS = {"small": "example", "usual": "tail", "large": "tail --size full"}

IMPORTS = {
    "import jax, equinox, diffrax": ["-c", "import jax, equinox, diffrax"],
    "import gsvgd_jax": ["-c", "import gsvgd_jax"],
    "import solve_moments": ["-c", "from gsvgd_jax import solve_moments"],
    "import sup_w2_squared": ["-c", "from gsvgd_jax import sup_w2_squared"],
    "import study": ["-c", "from gsvgd_jax import study"],
    "gsvgd --help": ["-m", "gsvgd_jax", "--help"],
}

# Each script, with the words that select its cases at the quick size.
RACES = {
    "study": ["1"],
    "w2": ["2,64"],
    "honesty": ["5,64,20"],
    "flows": ["condition 1e6, d = 10"],
    "fit": ["german"],
    "derivatives": ["w2, d = 2"],
    "constants": ["whole, d = 1."],
    "scale": ["cache"],
    "sizes": ["d = 2, N = 4,096"],
    "variants": ["flows"],
}


def python(words, folder, **environment):
    """What a Python process prints, its seconds, and its peak GiB, sampled every 10 ms."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, peak, env = time.perf_counter(), 0, os.environ | environment
        child = psutil.Popen([sys.executable, *words], cwd=folder, env=env, stdout=out, stderr=err)
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        out.seek(0), err.seek(0)
        if child.returncode:
            raise subprocess.SubprocessError(f"status {child.returncode}: {err.read()[-2000:]}")
        return out.read(), seconds, peak / 2**30


def command(name, scale, seed):
    """Cold is with an empty compilation cache, and warm is the next run."""
    axis, flags, small, usual = COMMANDS[name]
    size = {"small": small, "usual": usual, "large": 10 * usual}[scale]
    flags = flags.format(CLAIMS[scale] if name == "reproduce" else size).split()
    record = {"axis": axis, "size": size, "power": 1.0, "mode": "command"}
    with tempfile.TemporaryDirectory() as home:
        if name == "fit":
            x, y = table(np.random.default_rng(seed), size)
            header = ",".join(["y", *(f"x{k}" for k in range(1, x.shape[1]))])
            rows = np.column_stack([y, x[:, 1:]])
            np.savetxt(Path(home, flags[0]), rows, "%.17g", ",", header=header, comments="")
        else:
            flags += ["--seed", str(seed)]
        words = ["-m", "gsvgd_jax", name, *flags]
        (_, cold, peak), (out, warm, _) = (
            python(words, home, XDG_CACHE_HOME=home, HOME=home) for _ in range(2)
        )
    if name == "fit":
        found = json.loads(out)
        record["error"] = logistic_residual(x, y, found["mean"], found["cov"])
    return [record | {"cold_s": cold, "warm_s": warm, "peak_gib": peak}]


def imports(folder, rounds):
    """The least time of each, in turn. The peer is the first: the libraries underneath."""
    runs = [[python(words, folder)[1:] for words in IMPORTS.values()] for _ in range(rounds)]
    times, peaks = np.min(runs, axis=0).T
    return [
        {"case": name, "mode": "import", "warm_s": t, "peak_gib": peak, "peer_ratio": times[0] / t}
        for name, t, peak in zip(IMPORTS, times, peaks, strict=True)
    ]


def race(name, quick, folder):
    """Run a script. Its tables and figures go to `folder`."""
    script = Path(__file__).resolve().with_name(f"{name}.py")
    out, seconds, peak = python([script, *(RACES[name] if quick else [])], folder)
    (folder / f"race-{name}.md").write_text(out, encoding="utf-8")
    print(out, flush=True)
    return [{"mode": "race", "cold_s": seconds, "peak_gib": peak}]
