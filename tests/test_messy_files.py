"""Files as people save them give the clean files' result, or a message that names the cause."""

import gzip
from io import StringIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from kstack import KstackError, Stack

ROLES = ["train", "test", "sample_submission", "oof_x", "test_x"]


def clean_tables():
    rng = np.random.RandomState(0)
    signal = rng.randn(160)
    both = pd.DataFrame(
        {
            "id": rng.permutation(160),
            "price": (np.exp(signal) * 100).round(2),
            "age": pd.Series(rng.randint(1, 90, 160)).mask(rng.rand(160) < 0.1),
            "city": rng.choice(["Zürich", "Lima, Peru", None], 160),
            "day": pd.date_range("2024-01-01", periods=160).strftime("%Y-%m-%d"),
            "flag": rng.rand(160) < 0.5,
            "y": np.where(signal + rng.randn(160) / 2 > 0, "yes", "no"),
        }
    )
    said = pd.DataFrame({"id": both["id"], "p": (1 / (1 + np.exp(-2 * signal))).round(4)})
    sample = both[["id"]].assign(y=0.5)[:99:-1]
    tables = both[:100], both[100:].drop(columns="y"), sample, said[99::-1], said[:99:-1]
    return {role: table.reset_index(drop=True) for role, table in zip(ROLES, tables, strict=True)}


CLEAN = clean_tables()


def plain(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n", **options})


def saved_again(text):
    return pd.read_csv(StringIO(text)).to_csv()


def padded(table):
    cells = table.map(lambda cell: " NA  " if pd.isna(cell) else f" {cell}  ")
    return plain(cells.rename(columns=" {} ".format))


def zipped(path, text):
    with ZipFile(f"{path}.zip", "w") as archive:
        archive.writestr(path, text)


def text(form, encoding="utf-8"):
    return lambda path, table: Path(path).write_bytes(form(table).encode(encoding))


FORMS = {
    "semicolons": text(lambda t: plain(t, sep=";")),
    "tabs": text(lambda t: plain(t, sep="\t")),
    "byte-order mark": text(plain, "utf-8-sig"),
    "CRLF": text(lambda t: plain(t, lineterminator="\r\n")),
    "blank lines": text(lambda t: "\n" + plain(t, lineterminator="\n\n") + "  \n"),
    "empty rows": text(lambda t: plain(t) + "," * (t.shape[1] - 1) + "\n"),
    "gzip": lambda path, t: Path(f"{path}.gz").write_bytes(gzip.compress(plain(t).encode())),
    "zip": lambda path, t: zipped(path, plain(t)),
    "index": text(lambda t: t.to_csv()),
    "index twice": text(lambda t: saved_again(t.to_csv())),
    "index three times": text(lambda t: saved_again(saved_again(t.to_csv()))),
    "shuffled index": text(lambda t: t.set_axis(t.sample(frac=1, random_state=0).index).to_csv()),
    "concatenated index": text(lambda t: t.set_axis(t.index % (len(t) - 9)).to_csv()),
    "index of two levels": text(lambda t: pd.concat([t[:9], t[9:]], keys=["a", "b"]).to_csv()),
    "index in Parquet": lambda path, t: pd.read_csv(StringIO(t.to_csv())).to_parquet(
        path.replace(".csv", ".parquet")
    ),
    "letter case": text(lambda t: plain(t.rename(columns=str.upper))),
    "spaces": text(padded),
}


def result(role=None, write=None):
    for name, table in CLEAN.items():
        for old in Path().glob(f"{name}.*"):
            old.unlink()
        (write if name == role else text(plain))(f"{name}.csv", table)
    stack = Stack.from_folder(".", cache=None, verbose=False)
    [oof] = Path().glob("oof_x.*")
    stack.add_predictions(oof).run().write_submission("out.csv")
    tables = [table.rename(columns=str.lower) for table in stack.features(1)]
    return (
        tables,
        [*stack.problem.targets[0].y, *stack["x"].oof],
        Path("out.csv").read_text().lower(),
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_file_gives_the_clean_result(form):
    tables, *expected = result()
    for role in ROLES:
        own, *found = result(role, FORMS[form])
        assert found == expected, role
        for pair in zip(own, tables, strict=True):
            assert_frame_equal(*pair, obj=role)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (text(lambda t: "My export\n" + plain(t)), "remove any title"),
        (
            text(lambda t: "My export" + "," * (t.shape[1] - 1) + "\n" + plain(t)),
            "remove any title",
        ),
        (text(lambda t: "My export\n" + plain(t, sep=";")), "remove any title"),
        (text(plain, "utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(role, write, message):
    with pytest.raises(KstackError, match=message):
        result(role, write)


@pytest.mark.parametrize("role", ["train", "test", "oof_x", "test_x"])
def test_decimal_commas_are_refused(role):
    with pytest.raises(KstackError, match="decimals or thousands"):
        result(role, text(lambda t: plain(t, sep=";", decimal=",")))


def with_a_word(column):
    return text(lambda t: plain(t.assign(**{column: ["?", *t[column][1:]]})))


@pytest.mark.parametrize(("role", "column"), [("test", "price"), ("oof_x", "p"), ("test_x", "p")])
def test_a_word_where_numbers_are_needed_is_named(role, column):
    with pytest.raises(KstackError, match=rf"'{column}'.* holds numbers.*\?"):
        result(role, with_a_word(column))


def day_first(table):
    return table.assign(day=pd.to_datetime(table["day"]).dt.strftime("%d/%m/%Y"))


@pytest.mark.parametrize(
    ("role", "write", "said"),
    [
        ("train", with_a_word("price"), "'price' holds numbers, but also text (?)"),
        ("train", text(lambda t: plain(day_first(t))), "'day' holds dates, but also text (01/01/"),
        ("test", text(lambda t: plain(day_first(t))), "'day' holds dates, but also text (10/04/"),
    ],
)
def test_text_that_hides_a_quantity_is_pointed_out(role, write, said, capsys):
    result()
    assert not capsys.readouterr().err
    result(role, write)
    assert said in capsys.readouterr().err


def test_dates_in_an_ambiguous_form_are_pointed_out(capsys):
    Stack(day_first(CLEAN["train"]), target="y", verbose=False)
    assert "'day' holds dates like '01/01/2024'" in capsys.readouterr().err


def test_a_column_that_is_empty_in_train_may_hold_text_in_test():
    tables, *_ = result("train", text(lambda t: plain(t.assign(city=None))))
    assert tables[1]["city"].isna().all()


def test_a_prediction_files_ids_may_be_floats():
    assert result("oof_x", text(lambda t: plain(t.astype(float))))[1:] == result()[1:]


def test_ids_under_another_name_come_before_a_saved_index():
    train, said = (
        CLEAN[role].assign(id=CLEAN[role]["id"].rank().astype(int) - 1)
        for role in ("train", "oof_x")
    )
    said.rename(columns={"id": "passenger"}).to_csv("oof.csv")
    stack = Stack(train, target="y", id="id", verbose=False).add_predictions("oof.csv", name="x")
    assert stack["x"].oof == pytest.approx(said["p"][::-1].to_numpy())
