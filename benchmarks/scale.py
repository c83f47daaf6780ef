"""Studies at scale: two cores against one, the cost of storing, and the compilation cache.

python benchmarks/scale.py [cores] [storing] [cache]
"""

import os
import re
import subprocess
import sys
import tempfile
import time

from common import gs, heading, row, standard, timed

from gsvgd_jax._studies import folder

RATE = """
import os, timeit
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import jax
jax.config.update("jax_enable_x64", True)
import gsvgd_jax as gs
d, n = {dim}, {replicates}
problem = gs.cosine_example(0.1, d), gs.Gaussian([0.0] * d, jax.numpy.eye(d)), [256]
gs.study(*problem, n // 10)
print(n / min(timeit.repeat(lambda: gs.study(*problem, n), number=1, repeat=3)))
"""


def python(*words, **environment):
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *words], check=True, **options)


def cores():
    heading("d", "replicates/s, one core", "two cores", "ratio")
    for dim, replicates in ((1, 100_000), (2, 240)):
        # In turn, so that both meet the same noise.
        programs = [RATE.format(dim=dim, replicates=replicates, cores=k) for k in (1, 2, 1, 2)]
        rates = [float(python("-c", program).stdout) for program in programs]
        one, two = max(rates[0::2]), max(rates[1::2])
        row(dim, one, two, two / one)


def storing():
    """The same study with and without a folder, and the time spent writing blocks."""
    heading("replicates", "in memory, s", "stored, s", "of which writing, s", "ratio")
    problem, save, spent = (gs.cosine_example(0.1), standard(1), [256]), folder.Store.save, []
    folder.Store.save = lambda store: spent.append(timed(lambda: save(store), 0)[1])
    gs.study(*problem, 2000)
    plain = timed(lambda: gs.study(*problem, 6_000_000).slope.item(), 0)[1]
    with tempfile.TemporaryDirectory() as out:
        stored = timed(lambda: gs.study(*problem, 6_000_000, out=out).slope.item(), 0)[1]
    row("6,000,000", plain, stored, sum(spent), stored / plain)


def cache():
    heading("command", "run", "compiling, s", "whole, s")
    for words in ([], ["--dim", "2", "--sizes", "64", "--replicates", "16"]):
        with tempfile.TemporaryDirectory() as home:
            for run in ("first", "second"):
                start = time.perf_counter()
                command = "-m", "gsvgd_jax", "study", *words, "--out", f"{home}/{run}"
                log = python(*command, XDG_CACHE_HOME=home, JAX_LOG_COMPILES="1").stderr
                times = re.findall(r"Finished XLA compilation of .* in (\S+) sec", log)
                whole = time.perf_counter() - start
                row(" ".join(["study", *words]), run, sum(map(float, times)), whole)


if __name__ == "__main__":
    for part in (cores, storing, cache):
        if not sys.argv[1:] or part.__name__ in sys.argv[1:]:
            part()
