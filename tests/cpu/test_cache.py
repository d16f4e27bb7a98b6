import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import msd_cpu
from msd_cpu.kernels.tally import tally
from msd_cpu.native import identity, processor, workers

ROOT = Path(__file__).parents[2]

SCRIPT = """
import sys
import numpy as np
import msd_compile as msd
from msd_compile import ir

builder = ir.Builder()
x = builder.add("x", ir.Input(ir.Signal((40,), timed=False)))
program = msd.Program(builder.finish([builder.add("f", ir.Activation("gelu"), x)]))
print(f"{program.run(np.ones((1, 40))).outputs[0].mean():.4f}", "numba" in sys.modules)
"""
COMPILED, LOADED = "0.8413 True\n", "0.8413 False\n"


def start(cache, **settings):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), **settings}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, text=True, **pipes)


def test_two_processes_fill_the_cache_and_later_ones_need_no_numba(tmp_path):
    first, second = (process.communicate() for process in [start(tmp_path), start(tmp_path)])
    assert {first[0], second[0]} <= {COMPILED, LOADED}
    assert "compiling kernels" in first[1] + second[1]
    assert start(tmp_path).communicate() == (LOADED, "")

    (damaged,) = tmp_path.glob("*/copy-*")
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert start(tmp_path).communicate()[0] == COMPILED


def test_it_runs_with_nowhere_to_keep_kernels_and_with_numba_switched_off(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file", NUMBA_DISABLE_JIT="1").communicate()[0] == COMPILED


def test_a_worker_compiles_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MSD_THREADS", "2")
    monkeypatch.setattr(subprocess.Popen, "kill", lambda _: None)  # so it is waited for
    with workers.compiling([workers.Order("msd_cpu.kernels.moves", "copy", ())] * 10):
        pass
    source = SimpleNamespace(__module__="msd_cpu.kernels.moves", __name__="copy")
    assert [path.name for path in tmp_path.glob("*/*")] == [f"copy-{identity.cache_key(source, ())}"]


@pytest.fixture
def key():
    """The key of one kernel, as a new process would work it out."""

    def fresh():
        identity._common_digest.cache_clear()
        return identity.cache_key(tally, (1, True, False))

    yield fresh
    identity._common_digest.cache_clear()


def test_the_key_follows_the_processor_and_the_source_of_every_kernel(key, monkeypatch, tmp_path):
    keys = {key()}
    monkeypatch.setattr(processor, "FEATURES", "+other")
    keys.add(key())
    monkeypatch.setattr(identity, "_PACKAGE", shutil.copytree(Path(msd_cpu.__file__).parent, tmp_path / "copy"))
    sources = [*tmp_path.glob("copy/kernels/**/*.py"), *tmp_path.glob("copy/native/**/*.py")]
    for path in sources:
        path.write_text(path.read_text() + "\n")
        keys.add(key())
    assert len(keys) == 2 + len(sources) > 10


def test_the_key_follows_numbas_version_and_its_settings(key, monkeypatch):
    first = key()
    monkeypatch.setenv("NUMBA_NUM_THREADS", "7")
    assert key() == first
    monkeypatch.setenv("NUMBA_OPT", "1")
    second = key()
    monkeypatch.setattr(identity, "version", lambda _: "0.1")
    assert len({first, second, key()}) == 3


def test_no_numba_is_allowed_past_the_release_that_is_tested():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    (allowed,) = (Requirement(r) for r in setup["options"]["install_requires"].split() if r.startswith("numba"))
    pins = (ROOT / "requirements" / "constraints.txt").read_text().split()
    (tested,) = (Version(pin.removeprefix("numba==")) for pin in pins if pin.startswith("numba=="))
    assert tested in allowed.specifier
    assert f"{tested.major}.{tested.minor + 1}" not in allowed.specifier
