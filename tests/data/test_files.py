import gzip
from pathlib import Path

import pandas as pd
import pytest

from kstack import KstackError
from kstack.data.readers import Parsing, read_header, read_table
from kstack.data.writers import written_atomically
from tests.helpers import quiet_stack

CLEAN = "id,n,city,y\n007,1,Oslo,None\nNA,2,,Mild\n7,3,Lima,None\n"
EXPECTED = [["007", 1, "Oslo", "None"], ["NA", 2, "", "Mild"], ["7", 3, "Lima", "None"]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", ",\n"),
        "\ufeff" + CLEAN,
        CLEAN + ",,,\n,,,\n",
        "".join(f"{k or ''},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(text):
    Path("t.csv.gz").write_bytes(gzip.compress(text.encode()))
    table = read_table("t.csv.gz", Parsing(verbatim=["ID"], labels=["y"]))
    assert list(table) == ["id", "n", "city", "y"]
    assert table.fillna({"city": ""}).to_numpy().tolist() == EXPECTED
    assert table["n"].dtype == "int64"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"My export\n" + CLEAN.encode(), "remove any title"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"a,b,y\nkg,EUR,\n1,2,0\n3,4,1\n", r"Row 1 of t.csv.*names or units.*kg, EUR"),
        (b"a,b\n1,2\n3,4\na,b\n5,6\n", r"Row 3 of t.csv.*names or units"),
        (b"a,b\n1,2,3\n4,5,6\n", "do not match its first line"),
        (b"a,b,a\n1,2,3\n", "several columns called a"),
    ],
)
def test_an_ambiguous_file_gets_a_message_that_names_the_cause(content, message):
    Path("t.csv").write_bytes(content)
    with pytest.raises(KstackError, match=message):
        read_table("t.csv")


def test_a_text_column_stays_text_in_a_test_file_that_looks_numeric():
    Path("train.csv").write_text("code,y\n" + "A1,0\n007,1\n" * 5)
    Path("test.csv").write_text("code\n007\n")
    assert quiet_stack("train.csv", "test.csv", target="y").features(1)[1]["code"][0] == "007"


def test_parquet_keeps_a_named_index_as_a_column():
    pd.DataFrame({"x": [1, 2]}, index=pd.Index(["a", "b"], name="id")).to_parquet("t.parquet")
    assert read_table("t.parquet").to_dict("list") == {"id": ["a", "b"], "x": [1, 2]}


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail():
        with written_atomically("out.csv") as draft:
            draft.write_text("half")
            raise OSError(28, "No space left on device")

    Path("out.csv").write_text("old")
    with pytest.raises(KstackError, match="No space left"):
        fail()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize("start", ["007", "", "True"])
def test_a_column_has_one_type_however_late_its_text_comes(start):
    # pandas reads a table of this width in blocks of 1,024 rows.
    lines = [",".join([cell] + ["1"] * 600) for cell in [start] * 2100 + ["A1"]]
    Path("t.csv").write_text("\n".join([",".join(map(str, range(601))), *lines]))
    column = read_table("t.csv")["0"]
    assert column.fillna("").tolist() == [start] * 2100 + ["A1"]
    assert column.dtype == pd.Series(["A1"]).dtype


def test_a_nameless_column_is_left_out_with_a_notice_unless_an_option_names_it(capsys):
    Path("t.csv").write_text(",x\na,1\nb,2\n")
    assert list(read_table("t.csv", Parsing(verbatim=["Unnamed: 0"]))) == ["Unnamed: 0", "x"]
    assert list(read_table("t.csv")) == ["x"]
    assert "Leaving out Unnamed: 0 of t.csv" in capsys.readouterr().err


@pytest.mark.parametrize("drop", [True, False])
def test_the_header_of_parquet_has_an_index_that_is_only_a_range(drop):
    table = pd.DataFrame({"id": [0, 1], "x": 1}, pd.RangeIndex(2, name="id"))
    table.drop(columns=["id"] * drop).to_parquet("t.parquet")
    assert read_header("t.parquet") == list(read_table("t.parquet")) == ["id", "x"]


@pytest.mark.parametrize("last", ['film" ever', "film"])
def test_bare_quotes_swallow_no_rows(last):
    Path("t.tsv").write_text(f'id\ttext\ty\n1\t"Great\t1\n2\tmeh\t0\n3\t{last}\t1\n4\tbad\t0\n')
    assert read_table("t.tsv").to_dict("list") == {
        "id": [1, 2, 3, 4],
        "text": ['"Great', "meh", last, "bad"],
        "y": [1, 0, 1, 0],
    }


@pytest.mark.parametrize("sep", [",", "\t"])
def test_a_quoted_cell_may_still_span_lines(sep):
    table = pd.DataFrame({"id": [1, 2], "text": ['a "b"\nc, d', "e"], "y": [0, 1]})
    table.to_csv("t.csv", sep=sep, index=False)
    assert read_table("t.csv").to_dict("list") == table.to_dict("list")


def test_a_partitioned_parquet_folder_is_one_table():
    table = pd.DataFrame({"x": [0.5, 1.5, 2.5], "part": [1, 1, 2]})
    table.to_parquet("t.parquet", partition_cols=["part"])
    assert read_header("t.parquet") == ["x", "part"]
    pd.testing.assert_frame_equal(read_table("t.parquet"), table)


def test_a_polars_lazy_frame_is_collected():
    polars = pytest.importorskip("polars")
    lazy = polars.LazyFrame({"x": range(10), "y": [0, 1] * 5})
    assert quiet_stack(lazy, lazy, target="y").features(1)[1]["x"].tolist() == list(range(10))
