"""Files as people save them give the clean files' result, or a message that names the cause."""

import gzip
from functools import partial
from io import StringIO
from pathlib import Path
from unicodedata import normalize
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
            "price": (np.exp(signal) * 1000 - 300).round(2),
            "age": pd.Series(rng.randint(1, 90, 160)).mask(rng.rand(160) < 0.1),
            "city": rng.choice(["Zürich", "Lima, Peru", None], 160),
            "day": rng.choice(pd.date_range("2023-11-01", periods=160).strftime("%Y-%m-%d"), 160),
            "flag": rng.rand(160) < 0.5,
            "y": np.where(signal + rng.randn(160) / 2 > 0, "yes", "no"),
        }
    )
    y_pred = pd.DataFrame({"id": both["id"], "p": (1 / (1 + np.exp(-2 * signal))).round(4)})
    sample = both[["id"]].assign(y=0.5)[:99:-1]
    tables = both[:100], both[100:].drop(columns="y"), sample, y_pred[99::-1], y_pred[:99:-1]
    return {role: table.reset_index(drop=True) for role, table in zip(ROLES, tables, strict=True)}


CLEAN = clean_tables()


def plain(table, **options):
    return table.to_csv(**{"index": False, "lineterminator": "\n", **options})


def saved_again(text):
    return pd.read_csv(StringIO(text)).to_csv()


def padded(table):
    cells = table.map(lambda cell: " NA  " if pd.isna(cell) else f" {cell}  ")
    return plain(cells.rename(columns=" {} ".format))


def zipped(path, text, *others):
    with ZipFile(f"{path}.zip", "w") as archive:
        for name in others:
            archive.writestr(name, "\0")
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
    "decimal commas": text(lambda t: plain(t, sep=";", decimal=",")),
    "zip from macOS": lambda path, t: zipped(path, plain(t), "__MACOSX/._table.csv"),
}


def result(roles=(), write=None):
    roles = [roles] if isinstance(roles, str) else roles
    for name, table in CLEAN.items():
        for old in Path().glob(f"{name}.*"):
            old.unlink()
        (write if name in roles else text(plain))(f"{name}.csv", table)
    stack = Stack.from_folder(".", cache=None, verbose=False)
    [oof] = Path().glob("oof_x.*")
    stack.add_predictions(oof).run().write_submission("out.csv")
    tables = [table.rename(columns=str.lower) for table in stack.features(1)]
    return (
        tables,
        [*stack.dataset.targets[0].y, *stack["x"].oof],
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


def respelled(column, spell, **options):
    return text(lambda t: plain(t.assign(**{column: t[column].map(spell, "ignore")}), **options))


def dates(form):
    return respelled("day", lambda day: form.format(pd.Timestamp(day)))


def amounts(form, **options):
    """``form`` has a format for positive amounts, and one for negative ones."""
    positive, negative = form.split(";")
    marks = str.maketrans(options.pop("marks", {}))

    def spell(amount):
        return (negative if amount < 0 else positive).format(abs(amount)).translate(marks)

    return respelled("price", spell, **options)


GERMAN = {"marks": {",": ".", ".": ","}, "sep": ";", "decimal": ","}
SPELLINGS = {
    "US dates": dates("{0.month}/{0.day}/{0.year}"),
    "US dates with short years": dates("{0.month}/{0.day}/{0:%y}"),
    "British dates": dates("{:%d/%m/%Y}"),
    "German dates": dates("{:%d.%m.%y}"),
    "dates at midnight": dates("{:%m/%d/%Y} 12:00:00 AM"),
    "dates with slashes": dates("{:%Y/%m/%d}"),
    "dates as numbers": dates("{:%Y%m%d}"),
    "Excel's dates": dates("{0.day}-{0:%b-%y}"),
    "SAS dates": dates("{:%d%b%Y}"),
    "long dates": dates("{0:%A, %B} {0.day}, {0.year}"),
    "Japanese dates": dates("{0.year}年{0.month}月{0.day}日"),
    "thousands": amounts("{:,.2f};-{:,.2f}"),
    "dollars": amounts("${:,.2f};-${:,.2f}"),
    "accounting": amounts(" $ {:,.2f} ; $ ({:,.2f})"),
    "trailing minus": amounts("{:.2f};{:.2f}-"),
    "typographic minus": amounts("{:.2f};\u2212{:.2f}"),
    "currency code": amounts("USD {:.2f};USD -{:.2f}"),
    "unit": amounts("{:.2f} kg;-{:.2f} kg"),
    "Swiss": amounts("{:,.2f};-{:,.2f}", marks={",": "'"}),
    "German": amounts("{:,.2f} €;-{:,.2f} €", **GERMAN),
    "French": amounts("{:,.2f};-{:,.2f}", **GERMAN | {"marks": {",": "\u202f", ".": ","}}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("roles", [["train"], ["test"], ["train", "test"]], ids="+".join)
def test_each_spelling_of_a_date_or_an_amount_gives_the_clean_table(spelling, roles):
    tables, *_ = result(roles, SPELLINGS[spelling])
    for own, role in zip(tables, ["train", "test"], strict=True):
        for column in ("price", "day"):
            assert own[column].tolist() == CLEAN[role][column].tolist()


@pytest.mark.parametrize("spell", [str.upper, partial(normalize, "NFD"), "{} ".format])
def test_levels_that_test_spells_otherwise_give_the_clean_table(spell):
    tables, *_ = result("test", respelled("city", spell))
    assert tables[1]["city"].fillna("").tolist() == CLEAN["test"]["city"].fillna("").tolist()


def with_a_word(column, word="?"):
    return text(lambda t: plain(t.assign(**{column: [word, *t[column][1:]]})))


@pytest.mark.parametrize("role", ["oof_x", "test_x"])
def test_a_word_among_predictions_is_named(role):
    with pytest.raises(KstackError, match=r"'p'.* holds numbers.*\?"):
        result(role, with_a_word("p"))


@pytest.mark.parametrize("word", ["?", "#DIV/0!", "about 12"])
@pytest.mark.parametrize("column", ["price", "day"])
@pytest.mark.parametrize("role", ["train", "test"])
def test_a_stray_word_is_missing_with_a_notice(role, column, word, capsys):
    result()
    assert not capsys.readouterr().err
    tables, *_ = result(role, with_a_word(column, word))
    first, *rest = tables[role == "test"][column]
    assert pd.isna(first)
    assert rest == CLEAN[role][column][1:].tolist()
    assert f"{word!r} among the" in capsys.readouterr().err


@pytest.mark.parametrize("role", ["train", "test"])
def test_dates_as_serial_numbers_in_one_table_are_refused(role):
    serial = respelled("day", lambda day: (pd.Timestamp(day) - pd.Timestamp("1899-12-30")).days)
    with pytest.raises(KstackError, match=r"Column 'day' holds (numbers|dates), but the test"):
        result(role, serial)


@pytest.mark.parametrize("role", ["train", "test"])
def test_a_closing_row_of_totals_is_named(role):
    def with_total(table):
        total = pd.DataFrame({"id": ["Total"], "price": table["price"].sum()})
        return plain(pd.concat([table, total]))

    with pytest.raises(KstackError, match=rf"row of totals \(row {len(CLEAN[role]) + 1}: Total"):
        result(role, text(with_total))


def test_a_column_that_is_empty_in_train_may_hold_text_in_test():
    tables, *_ = result("train", text(lambda t: plain(t.assign(city=None))))
    assert tables[1]["city"].isna().all()


def test_a_prediction_files_ids_may_be_floats():
    assert result("oof_x", text(lambda t: plain(t.astype(float))))[1:] == result()[1:]


def test_ids_under_another_name_come_before_a_saved_index():
    train, y_pred = (
        CLEAN[role].assign(id=CLEAN[role]["id"].rank().astype(int) - 1)
        for role in ("train", "oof_x")
    )
    y_pred.rename(columns={"id": "passenger"}).to_csv("oof.csv")
    stack = Stack(train, target="y", id="id", verbose=False).add_predictions("oof.csv", name="x")
    assert stack["x"].oof == pytest.approx(y_pred["p"][::-1].to_numpy())
