"""Ctrl-C keeps the draws so far, and a checkpoint resumes to those of an unbroken run."""

import _thread
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import Executor, Future

import numpy as np
import pytest

import marglik as ml
from marglik.samplers import chains, checkpoint
from marglik.samplers.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore::marglik.ReliabilityWarning")

PIMA = ml.datasets.load("pima_te")
PROBIT = ml.Model("type ~ glu + bp", PIMA, "binomial", "probit")
SLEEP = ml.Model("reaction ~ days + (1 | subject)", ml.datasets.load("sleepstudy"))
CUSTOM = ml.CustomModel(lambda a: -0.5 * a**2, lambda a: -0.5 * a**2, parameters={"a": (-9, 9)})
CASES = {
    "regression": (PROBIT, {"log_likelihood": True}),
    "gibbs": (PROBIT, {"method": "gibbs"}),
    "mixed": (SLEEP, {"effects": 7}),
    "pivot": (SLEEP, {"target": "h-likelihood"}),
    "custom": (CUSTOM, {}),
}


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr(chains, "PIECE", 1.0)


@pytest.fixture(autouse=True)
def _ctrl_c_is_heard():
    """A run that a shell started in the background inherits a handler that ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(monkeypatch, after):
    """Press Ctrl-C once, when the chains of 400 draws have taken so many steps."""
    report, pressed = Runner.report, []

    def reporting(runner, stage, done, total):
        if 400 <= total <= 500 and stage.startswith("Sampling") and done > after and not pressed:
            pressed.append(True)
            _thread.interrupt_main()
        report(runner, stage, done, total)

    monkeypatch.setattr(Runner, "report", reporting)


@pytest.mark.parametrize("case", CASES)
def test_ctrl_c_keeps_the_draws_and_a_checkpoint_completes_them(case, monkeypatch, tmp_path):
    model, options = CASES[case]
    whole, path = ml.sample(model, 400, seed=1, **options), tmp_path / "run"
    interrupt(monkeypatch, 250)
    with pytest.warns(ml.ReliabilityWarning, match=r"Interrupted after \d+ of 400"):
        part = ml.sample(model, 400, seed=1, checkpoint=path, **options)
    assert part.attrs["interrupted"]
    assert 100 < part["posterior"].sizes["draw"] < 300
    for name, group in part.children.items():
        expected = whole[name].to_dataset()
        if "draw" in group.dims:
            expected = expected.sel(draw=group["draw"])
        assert group.to_dataset().equals(expected)
    steps, advance = [], chains.Chains.advance
    monkeypatch.setattr(
        chains.Chains, "advance", lambda self: steps.append(self.done) or advance(self)
    )
    # The seed comes from the file, and the number of workers may change.
    assert ml.sample(model, 400, checkpoint=path, workers=3, **options).identical(whole)
    assert steps[0] > 200
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_ctrl_c_before_any_draw_is_passed_on(monkeypatch):
    interrupt(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        ml.sample(PROBIT, 400, seed=1, method="gibbs")


def test_a_process_killed_while_saving_resumes(tmp_path):
    script = """
import os, sys, numpy as np, marglik as ml
from marglik.samplers import chains, checkpoint
chains.PIECE, checkpoint.Checkpoint.is_due, savez, saves = 1.0, True, np.savez, []
def dying(file, **arrays):
    saves.append(file)
    if len(saves) == 9:
        file.write(b"half"), file.flush(), os._exit(9)
    savez(file, **arrays)
np.savez = dying
model = ml.Model("type ~ glu + bp", ml.datasets.load("pima_te"), "binomial", "probit")
ml.sample(model, 400, seed=1, checkpoint=sys.argv[1])
"""
    path = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    with np.load(path, allow_pickle=False) as saved:
        assert 0 < dict(saved)["array 0"].shape[1] < 400
    resumed = ml.sample(PROBIT, 400, seed=1, checkpoint=path)
    assert resumed.identical(ml.sample(PROBIT, 400, seed=1))


def test_an_executor_takes_longer_trips_to_the_same_draws(monkeypatch):
    class Elsewhere(Executor):
        tasks = 0

        def submit(self, task, /, *arguments):
            self.tasks, future = self.tasks + 1, Future()
            future.set_result(task(*arguments))
            return future

    monkeypatch.setattr(chains, "PIECE", 1e6)
    executor, options = Elsewhere(), {"seed": 1, "target": "h-likelihood"}
    assert ml.sample(SLEEP, 9000, executor=executor, **options).identical(
        ml.sample(SLEEP, 9000, **options)
    )
    assert executor.tasks


def test_the_checkpoint_of_another_run_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run"
    ml.sample(PROBIT, 50, seed=1, checkpoint=path)
    content, edited = path.read_bytes(), PIMA.assign(bp=PIMA["bp"] + (PIMA.index == 7))
    for model, options, cause in (
        (PROBIT, {"seed": 2}, "differed in seed"),
        (PROBIT, {"chains": 2}, "differed in chains"),
        (ml.Model(PROBIT.formula, edited, "binomial", "probit"), {}, "differed in data"),
        (PROBIT.with_priors(ml.Priors(ml.Normal(0, 3))), {}, "other priors"),
    ):
        with pytest.raises(ml.InputError, match=cause):
            ml.sample(model, 50, checkpoint=path, **options)
    assert path.read_bytes() == content


def test_what_is_no_checkpoint_is_refused(tmp_path):
    ml.sample(PROBIT, 50, seed=1, checkpoint=tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-40])
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    with (
        zipfile.ZipFile(tmp_path / "objects", "w") as archive,
        archive.open("header.npy", "w") as f,
    ):
        np.save(f, np.array([{}], object))
    for name in ("cut", "data.csv", "objects"):
        with pytest.raises(ml.InputError, match="not a checkpoint"):
            checkpoint.Checkpoint(tmp_path / name, {"seed": None})
    with pytest.raises(ml.InputError, match="folder is missing"):
        ml.sample(PROBIT, checkpoint=tmp_path / "none" / "run")
    with pytest.raises(ml.InputError, match="executor must be"):
        ml.sample(PROBIT, executor="tcp://somewhere")
