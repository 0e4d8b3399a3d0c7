"""A Dask cluster of worker processes on loopback gives what a serial run gives."""

import json
import os
import socket

import numpy as np
import pandas as pd
import pytest

import marglik as ml
from marglik.interface import cli, scheduler

distributed = pytest.importorskip("distributed")

PIMA = ml.datasets.load("pima_te")
PROBIT = ml.Model("type ~ glu + bp + ped", PIMA, "binomial", "probit")
SLEEP = ml.Model("reaction ~ days + (1 | subject)", ml.datasets.load("sleepstudy"))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_chains_equal_the_serial_run(client):
    serial, before = ml.sample(PROBIT, 20_000, seed=1, workers=1), tasks_run(client)
    for executor in (client, client.get_executor()):
        assert ml.sample(PROBIT, 20_000, seed=1, executor=executor).identical(serial)
    assert tasks_run(client) >= before + 8


def test_model_lists_equal_the_serial_run(client):
    smaller = ml.Model("type ~ glu", PIMA, "binomial", "probit")
    for models, count in ((PROBIT, 8), ([PROBIT, smaller], 2)):
        before = tasks_run(client)
        found = ml.compare(models, seed=2, executor=client)
        pd.testing.assert_frame_equal(found.table, ml.compare(models, seed=2).table, rtol=0, atol=0)
        assert tasks_run(client) == before + count


def test_replicates_equal_the_serial_run(client):
    fit, before = ml.fit(SLEEP), tasks_run(client)
    found = fit.bootstrap(600, lambda refit: refit.sigma, seed=3, executor=client)
    serial = fit.bootstrap(600, lambda refit: refit.sigma, seed=3, workers=1)
    np.testing.assert_array_equal(found.table, serial.table)
    assert tasks_run(client) > before


def test_a_replicated_study_equals_the_serial_run(client):
    design = {"x": [0, 1] * 30, "g": np.arange(60) // 2}
    chosen = {"(Intercept)": 0, "x": 0.5, "sd g (Intercept)": 2, "sigma": 1}
    study, before = ml.Study("y ~ x + (1 | g)", design, chosen), tasks_run(client)
    found = study.power("y ~ (1 | g)", 400, seed=5, executor=client)
    assert found.equals(study.power("y ~ (1 | g)", 400, seed=5, workers=1))
    assert tasks_run(client) > before


def test_data_are_sent_once_and_then_freed(client, monkeypatch):
    from distributed.comm.tcp import TCP

    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 5))
    frame = pd.DataFrame(x, columns=list("abcde")).assign(y=1 * (rng.random(len(x)) < 0.4))
    model, sent, write = ml.Model("y ~ .", frame, "binomial", "probit"), [], TCP.write

    async def counted(comm, message, *arguments, **options):
        size = await write(comm, message, *arguments, **options)
        if "Client" in (comm.name or "") or "ConnectionPool" in (comm.name or "") or not comm.name:
            sent.append((comm.peer_address, size))
        return size

    monkeypatch.setattr(TCP, "write", counted)
    before = tasks_run(client)
    ml.sample(model, 6000, 8, seed=1, executor=client, method="independence")
    to_scheduler = sum(size for peer, size in sent if peer == client.scheduler.address)
    assert tasks_run(client) >= before + 8
    assert x.nbytes < to_scheduler < 5 * x.nbytes  # The frame, the design and the response.

    def held():
        from marglik.samplers import cluster, parcels

        return len(cluster._held), sum(
            isinstance(item, np.ndarray) and len(item) == 20_000
            for call in parcels._unpacked.values()
            for item in call.values()
        )

    assert set(client.run(held).values()) == {(0, 0)}


def test_the_command_line_uses_the_scheduler(client, capsys):
    data = ["pima_te", "type ~ glu + bp", "--family", "binomial", "--link", "probit"]
    for command in (["sample", "--draws", "5000"], ["bf", "--subsets"]):
        answers, before = [], tasks_run(client)
        for where in ([], ["--scheduler", client.scheduler.address]):
            assert cli.main([command[0], *data, *command[1:], "--seed", "1", "--json", *where]) == 0
            answers.append(json.loads(capsys.readouterr().out))
        assert answers[0] == answers[1]
        assert tasks_run(client) > before


def test_an_absent_scheduler_is_named(monkeypatch, capsys):
    monkeypatch.setattr(scheduler, "_PATIENCE_SECONDS", 0.2)
    with socket.socket() as own:  # Bound and not listening, so it refuses.
        own.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        assert cli.main(["sample", "pima_te", "glu ~ bp", "--scheduler", address]) == 2
    assert f"Cannot reach a scheduler at {address!r}" in capsys.readouterr().err


def test_a_worker_may_die_midway(client, tmp_path):
    class DiesOnce(distributed.WorkerPlugin):
        name, started = "dies-once", 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == 2:
                try:
                    (tmp_path / "died").touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)

    client.register_plugin(DiesOnce())
    found = ml.sample(PROBIT, 20_000, 8, seed=4, executor=client)
    assert (tmp_path / "died").exists()
    assert found.identical(ml.sample(PROBIT, 20_000, 8, seed=4, workers=1))
