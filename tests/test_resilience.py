"""The command in processes of its own: killed, interrupted, doubled and spread out."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr
from helpers import sizes, standard

import gsvgd_jax as gs

SIZES = [8, 16]


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*words, sizes=(8,), replicates=3000, out="a", **environment):
        command = [sys.executable, "-m", "gsvgd_jax", "study", "--out", out, *words]
        command += ["--replicates", replicates, "--sizes", *sizes]
        with (log := tmp_path / f"{len(started)}.log").open("w") as stream:
            options = {"cwd": tmp_path, "env": os.environ | environment}
            process = subprocess.Popen(map(str, command), stdout=stream, stderr=stream, **options)
        process.printed = log.read_text
        started.append(process)
        return process

    yield launch
    for process in started:
        process.kill()
        process.wait()


def until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition() and all(process.poll() is None for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def blocks(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("*.nc")}


def unbroken(sizes, replicates):
    return gs.study(gs.cosine_example(0.1), standard(1), sizes, replicates)


def pair(launch, *each, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        words = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2
    each = each or ((), ())
    return [launch(*words, "--process-id", k, *each[k], **options) for k in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "--design moment-matched --sizes 256 --replicates 20000",
        "--dim 3 --sizes 1024 --replicates 24 --rtol 0.01",
        "--dim 10 --sizes 16 --replicates 48 --rtol 0.01",
    ],
)
def test_batched_factorisations_on_every_core_do_not_hang(tmp_path, words):
    command = [sys.executable, "-m", "gsvgd_jax", "study", *words.split()]
    assert subprocess.run(command, cwd=tmp_path, timeout=400).returncode == 0


@sizes(1, 20)
def test_a_study_killed_at_random_moments_equals_an_unbroken_one(launch, tmp_path, size):
    rng, folder, stored = np.random.default_rng(0), tmp_path / "a", {}
    study = {"sizes": [8] if size == 1 else SIZES, "replicates": 20_000}
    sweep = np.linspace(0, 0.4, 5 + 4 * size).tolist()
    words = "--sweep", "epsilon", *sweep

    def found():
        return {file: time for part in folder.glob("*=*") for file, time in blocks(part).items()}

    for kill in range(size):
        process = launch(*words, **study)
        # Some die as they start or compile; the others as they compute and write.
        if kill % 4 < 3:
            until(lambda before=stored: len(found()) > len(before), process)
        time.sleep(rng.uniform(0, 0.15 if kill % 4 < 3 else 3))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert stored.items() <= found().items()
        stored = found()
        assert gs.open_study(folder).completed.sum() < len(sweep) * len(study["sizes"]) * 20_000
    resumed = gs.study(
        gs.cosine_example, standard(1), **study, sweep={"epsilon": sweep}, out=folder
    )
    whole = gs.study(gs.cosine_example, standard(1), **study, sweep={"epsilon": sweep})
    xr.testing.assert_equal(resumed, whole)
    xr.testing.assert_equal(gs.open_study(folder), whole)
    assert stored.items() <= found().items()
    assert not list(folder.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stores_what_is_finished_and_a_second_run_is_refused(launch, tmp_path, how):
    process = launch(replicates=20_000_000)
    until(lambda: "N = 8" in process.printed(), process)
    with pytest.raises(gs.InputError, match="Another run is writing"):
        gs.study(gs.cosine_example(0.1), standard(1), [8], 10, out=tmp_path / "a")
    process.send_signal(how)
    assert process.wait(60) == 130
    assert "resume" in process.printed() and "Traceback" not in process.printed()
    stored = gs.open_study(tmp_path / "a")
    ran = stored.status == 0
    assert ran.sum() > 0
    expected = unbroken([8], stored.sizes["replicate"])
    xr.testing.assert_equal(stored.sup_w2_squared, expected.sup_w2_squared.where(ran))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 2])
def test_two_devices_and_two_processes_agree_with_one(launch, tmp_path, dim):
    count, problem = 3000 if dim == 1 else 40, (gs.cosine_example(0.1, dim), standard(dim))
    # The processes resume a study of which only the first has a part.
    gs.study(*problem, [8], count // 4, out=tmp_path / "processes")
    before = blocks(tmp_path / "processes")
    two = "--xla_force_host_platform_device_count=2"
    assert launch("--dim", dim, replicates=count, out="devices", XLA_FLAGS=two).wait() == 0
    both = pair(launch, *[("--dim", dim)] * 2, replicates=count, out="processes")
    assert [process.wait() for process in both] == [0, 0]
    assert ["E sup" in process.printed() for process in both] == [True, False]
    assert before.items() <= blocks(tmp_path / "processes").items()
    one = gs.study(*problem, [8], count)
    for name in ("devices", "processes"):
        xr.testing.assert_allclose(gs.open_study(tmp_path / name), one, rtol=1e-9)


@pytest.mark.slow
def test_a_process_that_dies_stops_the_other_with_its_results_stored(launch, tmp_path):
    first, second = pair(launch, replicates=20_000_000)
    until(lambda: "N = 8" in first.printed(), first, second)
    second.kill()
    assert first.wait(60) == 1
    assert "died" in first.printed() and "Traceback" not in first.printed()
    assert gs.open_study(tmp_path / "a").completed.sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "messages"),
    [
        (("--seed", 1), ["different studies"] * 2),
        (("--rtol", 2), ["Process 1 of this study stopped", "`rtol` must"]),
    ],
)
def test_processes_that_disagree_both_stop(launch, words, messages):
    for process, message in zip(pair(launch, (), words), messages, strict=True):
        assert process.wait(120) == 1
        assert message in process.printed()


@pytest.mark.slow
def test_a_second_run_compiles_nothing(launch, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    misses = []
    for out in "ab":
        process = launch(out=out, JAX_EXPLAIN_CACHE_MISSES="1", **home)
        assert process.wait() == 0
        misses.append(process.printed().count("PERSISTENT COMPILATION CACHE MISS"))
    assert misses[0] > misses[1] == 0
