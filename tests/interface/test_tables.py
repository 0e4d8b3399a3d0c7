"""Files as people save them, and what their columns mean."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marglik as ml
from marglik.interface.cli import main


@pytest.mark.parametrize("name", ml.datasets.names())
def test_every_bundled_data_set_loads(name):
    assert ml.datasets.load(name).notna().all(axis=None)


@pytest.mark.parametrize(("sep", "mark"), [(",", "."), (";", ",")])
def test_labels_that_are_one_number_are_refused_only_as_labels(tmp_path, sep, mark):
    labels = ["1.1", "1.10", "1.2", "NA"] * 4
    lines = ["y g", *(f"{i % 5}.5 {label}" for i, label in enumerate(labels))]
    path = tmp_path / "plots.csv"
    path.write_text("\n".join(lines).replace(" ", sep).replace(".", mark))
    data = ml.read_table(path, decimal=mark)
    for formula in ("y ~ (1 | g)", "y ~ factor(g)", "y ~ (1 | factor(g))"):
        with pytest.raises(ml.InputError, match=r"'g' has both 1\.1 and 1\.10"):
            ml.Model(formula, data)
    assert ml.Model("y ~ log(g)", data).coef_names == ("(Intercept)", "log(g)")
    assert len(ml.Model("y ~ g", data).rows) == 12


def test_a_row_of_totals_is_refused_but_a_level_named_total_is_not(tmp_path):
    path = tmp_path / "yields.csv"
    path.write_text("batch,y\nA,1.5\nB,2\nB,4\nTotal:,7.5\n,\n")
    with pytest.raises(ml.InputError, match=r"last row .* holds totals"):
        ml.read_table(path)
    path.write_text("surgery,y\npartial,1.5\ntotal,2\npartial,4\ntotal,3\n")
    assert len(ml.read_table(path)) == 4


CLEAN = pd.DataFrame(
    {
        "Größe (cm)": [1.5, -2.25, 1234.5, 4.0, 0.125, 6.5],
        "class": [3, 1, 4, 1, 5, 9],
        "plot.id": ["007", "007", "7", "7", "012", "012"],
        "town": ["São Paulo", "Aix; Alt", "None", "None", "São Paulo", "Aix; Alt"],
        "ok": [True, False, True, True, False, True],
    }
)


def read(tmp_path, content, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ml.read_table(path, **options)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (",", ","), ("|", ".")]),
    st.sampled_from(["", "My study\n", "My study, 2020\n\n", "Title{0}{0}{0}{0}\nBy{0}Ann\n"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "{0}\n", "\n{0}{0}\n", " \n \n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_way_of_saving_gives_the_clean_table(
    tmp_path_factory, marks, title, ending, encoding, quoting
):
    text = CLEAN.to_csv(index=False, sep=marks[0], decimal=marks[1], quoting=quoting)
    text = (title + text.replace("\n", ending)).format(marks[0])
    table = read(tmp_path_factory.mktemp("files"), text.encode(encoding))
    pd.testing.assert_frame_equal(table, CLEAN)


def test_workbooks_and_parquet(tmp_path, capsys):
    with pd.ExcelWriter(tmp_path / "data.XLSX", engine="openpyxl") as book:
        pd.DataFrame([["A cover page"]]).to_excel(book, sheet_name="about", index=False)
        CLEAN.to_excel(book, sheet_name="first", index=False, startrow=2, startcol=1)
        book.sheets["first"]["A1"] = "A title"
        CLEAN.head(3).to_excel(book, sheet_name="second", index=False)
    pd.testing.assert_frame_equal(ml.read_table(tmp_path / "data.XLSX"), CLEAN)
    assert len(ml.read_table(tmp_path / "data.XLSX", sheet="second")) == 3
    with pytest.raises(ml.InputError, match="Did you mean 'second'"):
        ml.read_table(tmp_path / "data.XLSX", sheet="Secnd")
    ordered = CLEAN.astype({"town": pd.CategoricalDtype(["None", "São Paulo", "Aix; Alt"])})
    ordered.to_parquet(tmp_path / "data.parquet")
    pd.testing.assert_frame_equal(ml.read_table(tmp_path / "data.parquet"), ordered)
    for name in ("data.XLSX", "data.parquet"):
        assert main(["fit", str(tmp_path / name), "`Größe (cm)` ~ log(class)", "--json"]) == 0
        slope = json.loads(capsys.readouterr().out)["coef"]["log(class)"]
        assert slope == pytest.approx(np.polyfit(np.log(CLEAN["class"]), CLEAN.iloc[:, 0], 1)[0])


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    (tmp_path / name).write_text("y,x\n1,2\n")
    with pytest.raises(ml.InputError, match="Cannot read"):
        ml.read_table(tmp_path / name)
    with pytest.raises(ml.InputError, match="sep does not apply"):
        ml.read_table(tmp_path / name, sep=";")


def test_codes_keep_their_zeros_and_a_formula_says_what_they_are(tmp_path):
    table = read(tmp_path, CLEAN.to_csv(index=False))
    grouped = ml.Model("class ~ (1 | plot.id)", table)
    assert list(grouped.random[0].grouping.labels) == ["007", "012", "7"]
    assert len(ml.Model("class ~ factor(plot.id)", table).coef_names) == 3
    numbers = ml.Model("class ~ as.numeric(plot.id)", table).design.matrix[:, 1]
    assert numbers.tolist() == [7, 7, 7, 7, 12, 12]
    with pytest.raises(ml.InputError, match=r"codes such as '007'.*as\.numeric\(plot\.id\)"):
        ml.Model("class ~ plot.id", table)
    long = read(tmp_path, "y,g\n1,9007199254740992\n2,9007199254740993\n3,\n")
    assert long["g"].nunique() == 2


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1.234,5", "−7"], {}, [1234.5, -7]),
        (["1,234.5", "+7"], {}, [1234.5, 7]),
        (["1 234,5", "1e3"], {}, [1234.5, 1000]),
        (["1.234", "5.678"], {}, [1.234, 5.678]),
        (["1,234", "950"], {"decimal": "."}, [1234, 950]),
        (["1,234", "950"], {"decimal": ","}, [1.234, 950]),
        (["1.234", "950"], {"decimal": ","}, [1234, 950]),
    ],
)
def test_numbers_as_they_are_written(tmp_path, cells, options, expected):
    table = read(tmp_path, "x;g\n" + "".join(f"{cell};a\n" for cell in cells), **options)
    assert table["x"].tolist() == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1;1,234 2;5,678 4;950", "set decimal"),
        ("1;1.234 2;5.678 4;950", "set decimal"),
        ("1,5;1.234 2;5.678 4;2.001", "set decimal"),
        ("1;1,5 2;2.5 4;3", "set decimal"),
        ("1;1 2;2 4;3 ;lost", "'lost' in row 4"),
        ("1;1 2;2 4;3 5;4.5 1;nd 2;nd 3;nd 4;nd 5;nd", "'nd' in row 5"),
        ("1;1kg 2;2kg 4;3kg 5;4kg 1;5kg 2;6kg", "with a unit"),
        ("1;Yes 2;yes\t 4;no", "'Yes' and 'yes'"),
        ("1;d’Or 2;d'Or 4;no", "differ only"),
        ('1;"a 2;b 4;c', "never closed"),
        ("1;2 " * 300 + "1;2;3;4", "line 302 has more fields"),
    ],
)
def test_what_is_ambiguous_is_never_silently_a_factor_or_a_number(tmp_path, rows, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model("y ~ x", read(tmp_path, "y;x\n" + rows.replace(" ", "\n")))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (",y,x\n0,1,2\n1,3,5\n", {}),
        ("y,,x\n1,a,2\n3,b,5\n", {}),
        ("y,x,\n1,2,\n3,5,a remark\n", {}),
        ("y,x\n1,2,\n3,5,\n", {}),
        ("sep=;\ny;x\n1;2\n3;5\n", {}),
        ("y    x\n1    2\n3    5\n", {"sep": " "}),
        ("By,Ann\n\ny,x\n1,2\n3,5\n", {"skip": 2}),
        ("Title\nid,y,x,2020\na,1,2,7\nb,3,5,8\n", {}),
        ('"A\ntitle"\ny,x,"two\nlines"\n1,2,a\n3,5,b\n', {}),
    ],
)
def test_the_row_of_names_is_found(tmp_path, content, options):
    table = read(tmp_path, content, **options)
    assert table[["y", "x"]].to_dict("list") == {"y": [1, 3], "x": [2, 5]}


@pytest.mark.parametrize("name", ["class", "lambda", "if", "in", "None", "True", "a.b", "é"])
def test_any_word_can_name_a_column(name):
    data = {"y": [1.0, 2, 4, 3, 7], name: [1.0, 3, 2, 5, 4]}
    model = ml.Model(f"y ~ {name} + log({name})", data)
    assert model.coef_names == ("(Intercept)", name, f"log({name})")


def test_a_point_is_decimal_where_commas_separate(tmp_path):
    assert read(tmp_path, "x,g\n1.125,a\n950,b\n")["x"].tolist() == [1.125, 950]


def test_a_parquet_files_named_index_is_a_column(tmp_path):
    CLEAN.set_index("plot.id").to_parquet(path := tmp_path / "data.parquet")
    pd.testing.assert_frame_equal(ml.read_table(path), CLEAN, check_like=True)
    CLEAN.set_index("plot.id", drop=False).to_parquet(path)
    assert list(ml.read_table(path)) == list(CLEAN)
    CLEAN.iloc[[4, 0, 1]].to_parquet(path)
    pd.testing.assert_frame_equal(ml.read_table(path), CLEAN.iloc[[4, 0, 1]])


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_every_column_that_was_read_can_be_edited(tmp_path, suffix):
    data, path = CLEAN.astype({"town": "category"}), tmp_path / f"data.{suffix}"
    getattr(data, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    for name in data:
        table = ml.read_table(path)
        table.loc[table.index == 0, name] = table[name].iloc[-1]
        assert table[name].iloc[0] == data[name].iloc[-1]


@pytest.mark.parametrize("name", ["dose (mg)", "temp.°C", "2nd", "plot.id", "class"])
@pytest.mark.parametrize("cells", [["1", "2", "3", "n.d."], ["Yes", "No", "yes", "No"]])
def test_the_term_that_a_refusal_suggests_can_be_pasted(name, cells):
    data = {"y": np.arange(12.0), name: cells * 3}
    with pytest.raises(ml.InputError) as refusal:
        ml.Model(f"y ~ `{name}`", data)
    term = re.search(r"write (factor\(.*\)) (if|to)", str(refusal.value))[1]
    assert len(ml.Model(f"y ~ {term}", data).coef_names) == len(set(cells))
