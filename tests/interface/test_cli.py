import json

import pandas as pd
import pytest
import xarray as xr

import marglik as ml
from marglik.interface.cli import main
from marglik.interface.report import from_log
from tests.support import CASES, DATA

PIMA = ["pima_te", "type ~ 0 + glu + bp + ped", "--family", "binomial", "--link", "probit"]


def as_json(capsys, *arguments):
    assert main([*arguments, "--seed", "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_json_has_the_python_result_under_its_names(capsys):
    printed = as_json(capsys, "bf", *PIMA, "--null", "ped = 0", "--prior", "GPrior()")
    priors = ml.Priors(ml.GPrior())
    model = ml.Model(PIMA[1], ml.datasets.load("pima_te"), "binomial", "probit", priors=priors)
    result = ml.bayes_factor(model, "ped = 0", seed=1)
    assert all(hasattr(result, key) for key in printed)
    assert [printed[key] for key in ("log_bf01", "mcse")] == [result.log_bf01, result.mcse]
    assert printed["estimates"]["chib"]["mcse"] == result.estimates.mcse["chib"]
    assert printed["bf01"] == pytest.approx(3.1074, abs=3e-4)


def test_a_null_formula_with_its_own_prior(capsys):
    case = CASES["pima_nuisance_mismatch"]
    large, small = (case["models"][which]["formula"] for which in ("m1", "m0"))
    options = ["--null", small, "--prior", "Normal(0, 10)", "--null-prior", "normal(sd=1)"]
    printed = as_json(capsys, "bf", str(DATA / "pima_std.csv"), large, *PIMA[2:], *options)
    assert abs(printed["log_bf01"] - case["expected"]["log_bf01"]) < 4 * printed["mcse"]


def test_overflow_leaves_valid_json(capsys):
    priors = ["--prior", "(Intercept) ~ Normal(0, 1)", "--prior", "x ~ Normal(0, 1)"]
    priors += ["--sigma2-prior", "InverseGamma(2, 1)"]
    printed = as_json(
        capsys, "bf", str(DATA / "s09_overflow.csv"), "y ~ x", "--null", "x=0", *priors
    )
    assert printed["log_bf10"] == pytest.approx(1116.9085, abs=1e-3)
    assert (printed["probability_null"], printed["probability_alternative"]) == (0, 1)


def test_sample_prints_and_saves_but_never_overwrites(capsys, tmp_path):
    path = tmp_path / "draws.nc"
    command = ["sample", *PIMA, "--prior", "GPrior()", "--output", str(path)]
    ped = as_json(capsys, *command)["summary"]["ped"]
    assert abs(ped["mean"] - 0.3502) < 4 * ped["mcse_mean"] + 0.004
    saved = xr.load_datatree(path).posterior["coef"].sel(term="ped")
    assert float(saved.mean()) == pytest.approx(ped["mean"])
    assert main(command) == 2
    assert "exists already" in capsys.readouterr().err
    assert main(["sample", "attitude", "rating ~ learning"]) == 0
    assert "\nsigma " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("y,w\n1,2\n0,3\n", [], "Unknown column 'x'"),
        ("y,x\n1,2\n7,3\n", ["--family", "binomial"], "y is 7 in row 2"),
        ("y,x\n1,2\n0,Inf\n", [], "x is inf in row 2"),
        ("y,x\n", [], "no rows"),
        ("", [], "is empty"),
        (None, [], "No such file"),
        ("By,Ann\ny,x\n1,2\n", [], "set skip"),
        ("y,x\n1,2,5\n2,4,5\n", [], "more fields"),
        ("y,x,x\n1,2,3\n", [], "2 columns are named 'x'"),
        ("y;x\n1,500;2\n2,500;3\n", [], "decimal commas"),
        ("y,x\n1,\xe9\n", ["--encoding", "utf-8"], "encoding"),
        ("y,x\n1,2\n0,3\n4,4\n", ["--prior", "Flat"], "x, which is tested, is improper"),
        ("y,x\n1,2\n0,3\n4,4\n", ["--prior", "Normal(print(1))"], "Cannot read the prior"),
        ("y,x\n1,2\n0,3\n4,4\n", ["--prior", "Normal(1, 2, 3, 4)"], "Cannot use the prior"),
        ("y,x\n1,2\n0,3\n4,4\n", ["--draws", "many"], "many"),
    ],
)
def test_bad_input_gets_one_line(capsys, tmp_path, content, options, message):
    path = tmp_path / "data.csv"
    if content is not None:
        path.write_bytes(content.encode("latin-1"))
    assert main(["bf", str(path), "y ~ x", "--null", "x = 0", *options]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.count("\n") == 1
    assert message in err


@pytest.mark.parametrize(
    "content",
    [
        "count,g\n1.5,None\n,b\n",
        "\ufeffcount;g\r\n1.5;None\r\n\r\nNA;b\r\n;\r\n",
        "count \tg\n1.5\tNone\nNaN\tb",
        '\n"count", "g"\n1.5, None\n, b\n',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "data.csv").write_bytes(content.encode())
    wanted = pd.DataFrame({"count": [1.5, None], "g": ["None", "b"]})
    pd.testing.assert_frame_equal(ml.read_table(tmp_path / "data.csv"), wanted)


def test_a_one_column_file(tmp_path):
    (tmp_path / "data.csv").write_text("count\n1\n2\n")
    assert ml.read_table(tmp_path / "data.csv").to_dict("list") == {"count": [1, 2]}


def test_html_keeps_column_names_as_text():
    data = ml.datasets.load("attitude").rename(columns={"learning": "<script>"})
    html = ml.bayes_factor(
        ml.Model("rating ~ `<script>`", data), "`<script>` = 0", seed=1
    )._repr_html_()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html


@pytest.mark.parametrize(
    ("log_value", "text"), [(0, "1.00"), (-2302.585093, "1.00e-1000"), (1116.9085, "1.17e485")]
)
def test_numbers_print_from_their_logs(log_value, text):
    assert from_log(log_value, 3) == text


def test_a_notebook_shows_each_tables_title():
    model = ml.Model("reaction ~ days + (1 | subject)", ml.datasets.load("sleepstudy"))
    html = ml.fit(model)._repr_html_()
    assert "<th>Random effects</th>" in html
    assert "<th>Fixed effects</th>" in html
