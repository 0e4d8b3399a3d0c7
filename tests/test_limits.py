"""Past a limit the refusal is clear, and comes before the memory or the time is spent."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import marglik as ml
from marglik.numerics.jit import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
def test_refusals_come_within_the_caps():
    from tests.past_limits import REQUESTS

    done = subprocess.run(
        [sys.executable, "-m", "tests.past_limits"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for name, (_, words) in REQUESTS.items():
        kind, message, _ = outcomes[name]
        assert kind == "InputError", name
        assert words in message, name
        assert len(message) < 500, name


def test_large_but_real_formulas_are_within_the_limits():
    rng = np.random.default_rng(1)
    data = {f"gene{j}": rng.normal(size=1200) for j in range(1000)}
    names, data["y"] = list(data), rng.normal(size=1200)
    assert len(ml.Model(f"y ~ {' + '.join(names)}", data).coef_names) == 1001
    assert len(ml.Model(f"y ~ ({' + '.join(names[:30])})^2", data).coef_names) == 466
    total = ml.Model(f"y ~ {'(' * 49}I({' + '.join(names[:150])}){')' * 49}", data)
    assert total.design.matrix[:, 1] == pytest.approx(sum(data[name] for name in names[:150]))


def test_kernels_have_a_folder_even_if_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    folder = cache_folder.__wrapped__("marglik.numerics.vector")
    folder.mkdir(parents=True)
    assert os.access(folder, os.W_OK)
