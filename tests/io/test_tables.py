"""The CSV reader where its blocks meet, held against pandas, which reads the whole file at once."""

import csv

import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from kerascov._src.core.storage import save_table
from kerascov._src.io import blocks, tables

WORDS = ["plain", "a, b", 'say "hi"', "two\nlines", "three\n\nlines, here", "NA", "café"]


@pytest.fixture(autouse=True, params=[97, 256, 1000])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", request.param)
    monkeypatch.setattr(blocks, "_PER_COLUMN", 1)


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
    ("row", "problem"), [("1,x", ": it has 2 cells"), ("1,x,2,3", ": it has 4"), ("1,x,", ".*missing")]
)
def test_a_late_fault_is_told_by_its_line(frame, row, problem, tmp_path):
    start = frame[:120].to_csv(index=False, lineterminator="\n")
    rest = frame[120:].to_csv(index=False, header=False, lineterminator="\n")
    (tmp_path / "t.csv").write_bytes(f"{start}{row}\n{rest}".encode())
    with pytest.raises(kc.InputError, match=f"line {len(start.splitlines()) + 1}{problem}"):
        tables.read(tmp_path / "t.csv").frame()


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
