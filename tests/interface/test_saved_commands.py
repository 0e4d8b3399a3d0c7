"""What one command saves, another prints and predicts from."""

import json

import pytest

from marglik.interface.cli import main

MODEL = ["attitude", "rating ~ complaints + learning"]


def printed(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(
    "command", [["fit"], ["sample", "--seed=1"], ["bf", "--null=learning = 0", "--seed=1"]]
)
def test_show_prints_what_the_command_did(capsys, tmp_path, command, form):
    path = tmp_path / "saved.nc"
    first = printed(capsys, command[0], *MODEL, *command[1:], *form, "--output", path)
    second = printed(capsys, "show", path, *form)
    if form:  # A fit's last digits may differ.
        first, second = (
            json.loads(t, parse_float=lambda x: round(float(x), 7)) for t in (first, second)
        )
    assert second == first
    assert main([command[0], *MODEL, *command[1:], "--output", str(path)]) == 2


@pytest.mark.parametrize("drawn", [[], ["--seed=1"]])
def test_predict_reads_a_saved_fit_or_draws(capsys, tmp_path, drawn):
    path, new = tmp_path / "saved.nc", tmp_path / "new.csv"
    new.write_text("complaints,learning\n50,60\n")
    printed(capsys, "sample" if drawn else "fit", *MODEL, *drawn, "--output", path)
    method = ["--method=posterior", *drawn] if drawn else []
    for rows in ([new], []):
        direct = printed(capsys, "predict", *MODEL, *rows, *method)
        assert printed(capsys, "predict", path, *rows) == direct
    assert main(["predict", str(path), str(new), "--family", "poisson"]) == 2
