"""Saved results come back as they were, and a file can neither run code nor be left half made."""

import json
import subprocess
import sys
import warnings
import zlib
from datetime import date
from decimal import Decimal

import arviz as az
import h5py
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import marglik as ml
from marglik.interface.saving import fits
from marglik.interface.saving.values import Reader, Writer
from marglik.likelihood import estimation
from marglik.likelihood.joint.search import Search
from tests import mixed, saved, support, zoo

NUMBERS = json.loads((saved.FOLDER / "numbers.json").read_text())


@pytest.fixture
def again(tmp_path):
    def saved_and_loaded(result, **options):
        ml.save(result, tmp_path / "result.nc")
        return ml.load(tmp_path / "result.nc", **options)

    return saved_and_loaded


def assert_same_fit(loaded, fit):
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.parameters, fit.parameters, rtol=1e-5)
    pd.testing.assert_series_equal(loaded.fitted, fit.fitted, rtol=1e-6)


def pixels(figure):
    figure.canvas.draw()
    image = np.array(figure.canvas.buffer_rgba())
    matplotlib.pyplot.close(figure)
    return image


@pytest.mark.parametrize("name", saved.RESULTS)
def test_the_files_of_format_1_still_open(name):
    result = ml.load(saved.FOLDER / f"{name}.nc", functions=saved.FUNCTIONS)
    np.testing.assert_allclose(saved.numbers(result), np.array(NUMBERS[name], float), rtol=1e-5)
    assert repr(result)


@pytest.mark.parametrize("name", ["bayes_factor", "comparison", "sensitivity", "bootstrap"])
def test_a_result_prints_and_plots_as_before(again, name):
    matplotlib.use("Agg")
    result = saved.RESULTS[name]()
    loaded = again(result)
    assert (type(loaded), repr(loaded)) == (type(result), repr(result))
    assert loaded._repr_html_() == result._repr_html_()
    assert np.array_equal(pixels(loaded.plot()), pixels(result.plot()))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_each_kind_of_fit_comes_back_without_a_search(again, name, monkeypatch):
    fit = zoo.fit(name)
    monkeypatch.setattr(estimation, "search", None)
    loaded = again(fit)
    assert_same_fit(loaded, fit)
    np.testing.assert_allclose(loaded.simulate(2, seed=1), fit.simulate(2, seed=1), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "reml", "coef_from": "marginal", "integration": "laplace"},
        {"method": "reml", "integration": 9},
        {"integration": "laplace2"},
        {"overdispersion": "quasi"},
        {"overdispersion": "eql"},
        {"overdispersion": "observation"},
    ],
)
def test_each_setting_comes_back(again, options):
    model = ml.Model(f"{mixed.COUNTS} + (1 | herd)", ml.datasets.load("cbpp"), "binomial")
    assert_same_fit(again(fit := ml.fit(model, **options)), fit)


@pytest.mark.filterwarnings("ignore::marglik.ReliabilityWarning")
def test_fits_on_a_boundary_or_with_a_far_origin(again):
    sleep = ml.datasets.load("sleepstudy").assign(day=lambda d: d["days"] + 2e5)
    flat = sleep.assign(x=np.random.default_rng(3).normal(1e4, 1, len(sleep)))
    found = [
        ml.fit(ml.Model("y ~ (1 | g)", mixed.table("s10_zero_variance"))),
        ml.fit(ml.Model("reaction ~ days + (x | subject)", flat)),
        ml.fit(ml.Model("y ~ treated", support.table("s07_separation"), "binomial")),
        ml.fit(ml.Model("reaction ~ day + (day | subject)", sleep)),
    ]
    assert [fit.on_boundary for fit in found] == [True, True, False, False]
    for fit in found:
        assert_same_fit(again(fit), fit)


GENERAL = {
    "series": lambda: zoo.model("nested", residual_correlation="ar1(t | g)"),
    "variances": lambda: ml.Model("normal ~ x + (1 | g)", zoo.data(), dispersion="~ (1 | g)"),
    "heavy": lambda: zoo.model("logit", random_distribution="student_t(4)"),
    "unobservables": saved.incomplete,
    "boundary": lambda: zoo.model("boundary", covariance=(sparse.eye_array(20), range(20))),
    "censored": lambda: zoo.model("nested", censored=(0, None)),
    "frailty": saved.survival,
    "categories": saved.categories,
    "missing": saved.incomplete,
    "related": saved.related,
    "curve": saved.curve,
    "latent": saved.latent,
}


@pytest.mark.parametrize("name", GENERAL)
def test_each_fit_of_the_general_engine_comes_back_without_a_search(again, name, monkeypatch):
    fit = ml.fit(GENERAL[name](), integration="laplace" if name == "unobservables" else "auto")
    with monkeypatch.context() as patched:
        patched.setattr(Search, "climb", None)
        loaded = again(fit, functions=saved.FUNCTIONS)
    assert (type(loaded), repr(loaded)) == (type(fit), repr(fit))
    pd.testing.assert_frame_equal(loaded.parameters, fit.parameters, rtol=1e-5)


def test_mass_points_come_back_without_a_search(again, monkeypatch):
    fit = ml.fit(saved.classes())
    monkeypatch.setattr(type(fit), "of", None)
    loaded = again(fit)
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict())


@pytest.mark.parametrize("part", ["point", "information"])
@pytest.mark.parametrize("change", [lambda array: array[1:], lambda array: 1.1 * array])
def test_a_file_does_not_depend_on_the_engines_coordinates(again, monkeypatch, part, change):
    fit = ml.fit(saved.related())
    summit = fits.summit_of(fit.estimate)
    monkeypatch.setattr(fits, "summit_of", lambda _: summit | {part: change(summit[part])})
    assert_same_fit(again(fit), fit)


def test_new_data_of_a_refit_are_saved_but_changed_arguments_are_refused(again):
    y = saved.data()["y"][::-1]
    refits = [ml.fit(model()).refit(y) for model in (saved.curve, saved.related)]
    for fit in [*refits, ml.fit(saved.latent()).refit({"y": y.reshape(8, 6).T})]:
        assert again(fit, functions=saved.FUNCTIONS).loglik == pytest.approx(fit.loglik)
    refits[1].model.arguments["covariance"].iloc[0, 0] = 2.0
    with pytest.raises(ml.InputError, match="no longer give it"):
        again(refits[1])


def test_a_new_process_prints_and_predicts_as_before(tmp_path):
    new = {"x": [0.5, 9.0], "f": ["é", "c"], "g": ["003", "007"]}
    results = {name: saved.RESULTS[name]() for name in ("fit", "draws")}
    expected = ""
    for name, result in results.items():
        ml.save(result, tmp_path / name)
        expected += f"{result!r}\n{result.predict(new).round(5)}\n"
    script = f"""import marglik as ml
for r in map(ml.load, {[str(tmp_path / name) for name in results]}):
    print(repr(r), r.predict({new}).round(5), sep="\\n")"""
    run = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True)
    assert run.stdout.decode().replace("\r", "") == expected, run.stderr


def test_draws_are_arviz_files_too(again, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        tree = ml.sample(saved.mixed(), 50, 2, effects=5, log_likelihood=True, seed=2**100)
    for loaded in (again(tree), again(ml.Draws(saved.mixed(), tree)).tree):
        xr.testing.assert_identical(loaded, tree)
    assert az.from_netcdf(tmp_path / "result.nc").posterior["coef"].equals(tree.posterior["coef"])


def test_only_the_columns_used_are_kept_with_their_labels_and_gaps(again):
    frame = pd.DataFrame(saved.data(), pd.date_range("2020", periods=48, tz="Europe/Paris"))
    frame["f"] = pd.Categorical(frame["f"], ["c", "é", "b", "none"])
    frame["g"] = pd.array([2**60 + int(g) for g in frame["g"]], "Int64")
    frame.iloc[3, 1] = frame.iloc[5, 4] = None
    weights = np.arange(48) % 3
    fit = ml.fit(ml.Model("y ~ . - unused - count + (1 | g)", frame, weights=weights))
    for each in (fit, fit.refit(fit.simulate(1, seed=1)[0])):
        assert_same_fit(loaded := again(each), each)
    assert set(loaded.model.coding.columns) == {"y", "x", "f", "g"}
    assert loaded.random_effects["g"].index.equals(fit.random_effects["g"].index)
    from_polars = ml.fit(ml.Model("y ~ f + (1 | g)", pl.DataFrame(saved.data())))
    assert_same_fit(again(from_polars), from_polars)


def test_a_function_is_given_again_and_another_is_noticed():
    path = saved.FOLDER / "fit_with_function.nc"
    with pytest.raises(ml.InputError, match=r"functions=\{'half'"):
        ml.load(path)
    with pytest.warns(ml.ReliabilityWarning, match="Pass the functions"):
        ml.load(path, functions={"half": np.abs})


def test_what_cannot_be_saved_or_read_is_refused(tmp_path):
    path = tmp_path / "result.nc"
    for result in (saved.plain(), ml.fit(saved.plain().pinned({1: 0.5})), str(path)):
        with pytest.raises(ml.InputError, match="Cannot save"):
            ml.save(result, path)
    with pytest.raises(ml.InputError, match="No such file"):
        ml.load(path)
    whole = (saved.FOLDER / "fit.nc").read_bytes()
    for content in (b"", b"y,x\n1,2\n", whole[:-300], whole.replace(b"scale(x)", b"scale(y)")):
        path.write_bytes(content)
        with pytest.raises(ml.InputError, match="damaged"):
            ml.load(path)


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("format", lambda _: 2, "Upgrade marglik"),
        ("contents", lambda text: text[:-9], "damaged"),
        ("contents", lambda text: text.replace('"HalfNormal"', '"read_table"'), "damaged"),
        ("contents", lambda text: text.replace('"float64"', '"object"'), "damaged"),
        (
            "contents",
            lambda text: text.replace("y ~", "y ~ __import__('os') +"),
            "Unknown function",
        ),
    ],
)
def test_an_altered_file_runs_nothing(tmp_path, attribute, change, message):
    (path := tmp_path / "fit.nc").write_bytes((saved.FOLDER / "fit.nc").read_bytes())
    with h5py.File(path, "r+") as file:
        attrs = file["marglik"].attrs
        attrs[attribute] = change(attrs[attribute])
        attrs["crc32"] = zlib.crc32(attrs["contents"].encode())
    with pytest.raises(ml.InputError, match=message):
        ml.load(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    (path := tmp_path / "result.nc").write_text("old")

    def fill_the_disk(tree, draft, **options):
        draft.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(ml.InputError, match="No space left"):
        ml.save(ml.fit(saved.plain()), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def through_json(value):
    writer = Writer()
    text = json.dumps(writer.node(value), allow_nan=False)
    return Reader(writer.vectors(), {}).value(json.loads(text))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
        ),
        max_leaves=8,
    )
)
def test_plain_values_come_back_exactly(value):
    assert repr(through_json(value)) == repr(value)


def test_tables_and_matrices_come_back_exactly():
    columns = {
        "a": np.array([1, 2**64 - 1], np.uint64),
        "b": pd.array([True, None]),
        3: ["x", None],
    }
    columns |= {"d": [date(2020, 1, 2), Decimal("1.10")], "e": pd.to_timedelta([1, None], "D")}
    table = pd.DataFrame(
        columns, pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["i", None])
    )
    pd.testing.assert_frame_equal(through_json(table), table, check_exact=True)
    matrix = sparse.random_array((5, 4), density=0.4, rng=1)
    assert np.array_equal(through_json(matrix).toarray(), matrix.toarray())
