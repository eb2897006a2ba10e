"""The CSV reader where its blocks meet, held against pandas, which reads the whole file at once."""

import csv
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from kerascov._src.core.storage import save_table
from kerascov._src.io import tables
from kerascov._src.io.text import synonyms_in

WORDS = ["plain", "a, b", 'say "hi"', "two\nlines", "three\n\nlines, here", "NA", "café"]


@pytest.fixture(autouse=True, params=[97, 256, 1000])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK", request.param)
    monkeypatch.setattr(tables, "_PER_COLUMN", 1)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    late_fractions = np.r_[np.arange(140), rng.normal(size=10).round(4)]
    return pd.DataFrame({"count": rng.integers(-99, 99, 150), "note": rng.choice(WORDS, 150), "rate": late_fractions})


def same_as_pandas(path, **options):
    found, footers = tables.read(path).frame()
    expected = pd.read_csv(path, na_filter=False, **options)
    pd.testing.assert_frame_equal(found, expected.astype({"note": object}), check_exact=True)
    assert footers == []


@pytest.mark.parametrize(
    "options", [{}, {"sep": ";", "decimal": ",", "encoding": "cp1252"}, {"sep": "\t", "encoding": "utf-16"}]
)
def test_cells_that_span_lines_and_blocks(frame, options, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False, lineterminator="\n", **options)
    same_as_pandas(tmp_path / "t.csv", **options)


def test_a_stray_quote_does_not_shift_the_later_blocks(frame, tmp_path):
    text = frame.to_csv(index=False, lineterminator="\n").replace(",plain,", ',5" disk,', 3)
    (tmp_path / "t.csv").write_bytes(text.encode())
    same_as_pandas(tmp_path / "t.csv")


def test_repeated_headers_and_a_total_are_dropped_in_any_block(frame, tmp_path):
    parts = [frame[start : start + 50].to_csv(index=False, lineterminator="\n") for start in (0, 50, 100)]
    text = ",,\n".join(parts) + "Total,,9\n"
    (tmp_path / "t.csv").write_bytes(text.encode())
    found, footers = tables.read(tmp_path / "t.csv").frame()
    pd.testing.assert_frame_equal(found, frame.astype({"note": object}))
    assert footers == [text.count("\n")]


@pytest.mark.parametrize(
    ("row", "problem"), [("1,x", ": it has 2 cells"), ("1,x,2,3", ": it has 4"), ("1,x,y", ".*not a number")]
)
def test_a_late_fault_is_told_by_its_line(frame, row, problem, tmp_path):
    start = frame[:120].to_csv(index=False, lineterminator="\n")
    rest = frame[120:].to_csv(index=False, header=False, lineterminator="\n")
    (tmp_path / "t.csv").write_bytes(f"{start}{row}\n{rest}".encode())
    with pytest.raises(kc.InputError, match=f"line {len(start.splitlines()) + 1}{problem}"):
        tables.read(tmp_path / "t.csv").frame(text=[1])


def test_a_line_inside_a_cell_that_looks_like_a_row(frame, tmp_path):
    frame.assign(note="see\n1,2,3,4\n5,6,7,8\nabove", last=1).to_csv(
        tmp_path / "t.csv", index=False, lineterminator="\n"
    )
    same_as_pandas(tmp_path / "t.csv")


def test_a_saved_table_is_safe_in_a_spreadsheet_and_reads_back(tmp_path):
    cells = ["=1+1", "-", "+44 20", "@all", "'=1", "''-", "'tis", "'", " =1", "\t1", "＝1", 'a "b", c', "x\ny"]
    cells += ["a ", " ", "a '", "\u200ba\u200b", "a\n"]
    save_table(tmp_path / "a.csv", {"=text": cells, "'-amount": [-1.5] * len(cells)})
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        written = [row[0] for row in csv.reader(file)]
    assert not any(cell.startswith(("=", "+", "-", "@", "\t", " ", "＝")) for cell in written)
    frame = tables.read(tmp_path / "a.csv").frame()[0]
    assert frame.to_dict("list") == {"=text": cells, "'-amount": [-1.5] * len(cells)}


def test_an_apostrophe_in_the_users_own_file_stays(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n'-,1\n'@me,0\n")
    assert tables.read(tmp_path / "a.csv").frame()[0]["text"].tolist() == ["'-", "'@me"]


@pytest.mark.parametrize(
    ("word", "encoding"), [("→", "utf-8"), ("niño", "cp1252"), ("привет", "utf-16-le"), ("猫", "utf-16")]
)
def test_a_short_file_is_not_taken_for_another_encoding(word, encoding, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\n{word},7\ntea,9\n", encoding)
    assert tables.read(tmp_path / "a.csv").frame()[0]["text"][0] == word


@pytest.mark.parametrize("last", ["Total", "mean", "a\rb", "a\r\nb", "\r", "art '"])
def test_our_own_last_row_reads_back(last, tmp_path):
    texts = [*WORDS * 9, last]
    save_table(tmp_path / "a.csv", {"text": texts, "label": range(len(texts))})
    assert tables.read(tmp_path / "a.csv").frame()[0]["text"].tolist() == texts
    assert pd.read_csv(tmp_path / "a.csv")["label"].tolist() == list(range(len(texts)))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_another_writers_quoted_file_keeps_its_apostrophes(ending, tmp_path):
    frame = pd.DataFrame({"text": ["two\nlines", "' tis", "art '", "'-ish"], "label": range(4)})
    frame.to_csv(tmp_path / "a.csv", index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator=ending)
    assert tables.read(tmp_path / "a.csv").frame()[0]["text"].tolist() == frame["text"].tolist()


def written(text, folder, encoding="utf-8", **options):
    (folder / "a.csv").write_bytes(text.encode(encoding))
    return tables.read(folder / "a.csv", **options)


@pytest.mark.parametrize("plain_rows", [0, 300])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[("賞金 が当たりました", "shift_jis"), ("恭喜你中奖了", "gbk"), ("당첨을 축하합니다", "cp949")],
        *[("прошу оформить возврат", "cp1251"), ("Proszę o zwrot pieniędzy", "cp1250")],
        *[("Kargo zamanında geldi", "cp1254"), ("Ζητώ επιστροφή", "cp1253")],
        *[(text, "cp1252") for text in ("£100 prize", "naïve", "España", "10°", "très déçu", "5 µm")],
    ],
)
def test_a_code_page_gives_the_text_as_written(text, encoding, plain_rows, tmp_path):
    rows = [f"plain row {at}" for at in range(plain_rows)] + [text]
    table = written("label,text\n" + "".join(f"1,{row}\n" for row in rows), tmp_path, encoding)
    assert table.frame()[0]["text"].tolist() == rows


def test_words_that_the_model_knows_in_no_code_page_leave_the_guess(tmp_path):
    table = written("label,text\n1,très déçu\n", tmp_path, "cp1252", vocabulary=["tea", "naïve", "привет"])
    assert table.frame()[0]["text"].tolist() == ["très déçu"]


def test_bytes_that_do_not_fit_and_workbooks_are_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(("text,label\n" + "день,1\n" * 10_001).encode() + b"\xe9t\xe9,0\n")
    with pytest.raises(kc.InputError, match="encoding utf-8, but byte"):
        tables.read(tmp_path / "a.csv")
    for archive in (shutil.make_archive(tmp_path / "a", kind, tmp_path, "a.csv") for kind in ("zip", "gztar")):
        with pytest.raises(kc.InputError, match="workbook or an archive"):
            tables.read(Path(archive))


@pytest.mark.parametrize(
    ("delimiter", "later", "amounts"),
    [
        (";", "0,5", [1169, 0.5]),
        (";", "1.200.300", [1169, 1200300]),
        (";", "0.5", [1.169, 0.5]),
        (",", "950", [1.169, 950]),
        (",", '"0,5"', [1169, 0.5]),
        (";", "950", None),
        ("\t", "2.500", None),
    ],
)
def test_a_point_before_three_digits_is_settled_by_any_row_or_named(delimiter, later, amounts, tmp_path):
    rows = [("amount", "n"), ("1.169", "1"), *[("7", "1")] * 20_000, (later, "1")]
    table = written("\n".join(map(delimiter.join, rows)), tmp_path)
    with mock.patch.object(tables, "_BLOCK", 30_000):
        if amounts:
            assert table.frame()[0]["amount"].iloc[[0, -1]].tolist() == amounts
            return
        with pytest.raises(kc.InputError, match="line 2, column 'amount': 1.169 is ambiguous"):
            table.frame()


@pytest.mark.parametrize("later", ['He is 6" tall', 'He is 6"', "no more quotes", '"Yes" she said'])
@pytest.mark.parametrize("delimiter", "\t,")
def test_stray_quotes_merge_no_rows(later, delimiter, tmp_path):
    texts = ["Hello", '"Keep well', *["Win now"] * 30, later, "Bye"]
    text = "".join(f"{label}{delimiter}{text}\n" for label, text in [("label", "text"), *enumerate(texts)])
    if delimiter == "\t" or later.endswith('"'):
        assert written(text, tmp_path, prose=True).frame()[0]["text"].tolist() == texts
    else:
        with pytest.raises(kc.InputError, match="line 3: a quote is left open"):
            written(text, tmp_path, prose=True).frame()


@pytest.mark.parametrize(
    ("last", "is_data"), [("average,3,1", True), ("mean,,0", True), ("Average,24.5,0.5", False), ("sum,1225,25", False)]
)
def test_a_last_row_is_a_summary_only_if_its_figures_are(last, is_data, tmp_path):
    rows = [f"{('poor', 'good')[at % 2]},{at},{at % 2}" for at in range(50)]
    assert len(written("\n".join(["rating,n,label", *rows, last]), tmp_path).frame()[0]) == 50 + is_data


@pytest.mark.parametrize(
    ("first", "row", "is_header"),
    [
        ("2019,2020,2021,label", "5,6,9,1", True),
        ("2019,2020,2021,kind", "5,6,9,cat", True),
        ("400,450.5,500,ripe", "5,6,9,1", True),
        ("2019,2020,2021", "5,6,9", True),
        ("country,1990,2000", "Peru,6,9", True),
        ("Chile,1990,2000", "Peru,1985,2011", False),
        ("4,7,y", "5,6,n", False),
        ("4,NA,7,1", "5,6,9,1", False),
        ("1,2,3,cat", "5,6,9,cat", False),
        ("4,,,", "5,6,9,1", False),
    ],
)
def test_a_header_may_be_of_numbers(first, row, is_header, tmp_path):
    table = written("\n".join([first, *[row] * 5]), tmp_path)
    assert (table.header is not None, len(table.frame()[0])) == (is_header, 5 if is_header else 6)


def test_ids_dates_and_gaps_come_out_intact(tmp_path):
    ids, days = [12345678901, 2**62 + 1, 7], ["2024-01-31", "01.02.2024", ""]
    frame = pd.DataFrame({"id": ids, "day": days, "rate": [0.1, None, 2], "card": pd.array([None, *ids[1:]], "Int64")})
    table = written(frame.to_csv(index=False), tmp_path)
    pd.testing.assert_frame_equal(table.frame()[0], frame.astype({"day": object}), check_exact=True)
    assert table.cells([0]).numbers[:, 0].tolist() == ids
    np.testing.assert_equal(table.cells([0, 2]).numbers[:, 1], [0.1, np.nan, 2])


def test_a_synonym_may_hold_a_separator(tmp_path):
    (tmp_path / "a.txt").write_text('noon: "12:00", 12:30; "twelve, sharp"\n')
    assert synonyms_in(tmp_path / "a.txt") == {"noon": ["12:00", "12:30", "twelve, sharp"]}
