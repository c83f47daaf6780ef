import os
import shutil
import tempfile

# Two test workers share two cores, and LAPACK's own threads would spin on both.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Workers and subprocesses inherit one compilation cache, which lasts for this run alone.
_OWNS_CACHE = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if _OWNS_CACHE:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="gsvgd-tests-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    # With a limit, JAX also locks the cache while it writes.
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**33)

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    yield
    jax.clear_caches()
