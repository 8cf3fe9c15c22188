import csv
import datetime
import gzip
import io

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dubito.tables import delimited, frames
from dubito.tables.columns import Schema
from dubito.tables.reading import read_table

CLEAN = """sold,price,area,town
2024-01-02,215000,81.5,Zürich
2024-03-25,980,,Oslo
2024-11-07,1250000,140.25,Zürich
"""
NUMBERS = [[19724, 215000, 81.5], [19807, 980, np.nan], [20034, 1250000, 140.25]]
GERMAN = """sold;price;area;town
02.01.2024;215.000;81,5;Zürich
25.03.2024;980;;Oslo
07.11.2024;1.250.000;140,25;Zürich
"""
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "german": GERMAN,
    "german under a title": "Sales, by town\n\n" + GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "padded title": "Sales,,,\nMade on,2024-12-01,,\n,,,\n" + CLEAN,
    "wide title": "Made by,the sales office,2024\n" + CLEAN,
    "names of groups": "When,Size,Size,Where\n" + CLEAN,
    "title as wide as the table": "Sales,by town,draft,not final\n" + CLEAN,
    "comments above": "# one\n# two\n" + CLEAN,
    "empty rows around": CLEAN.replace("town\n", "town\n\n") + ",,,\n\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "trailing on data only": CLEAN.replace("ch\n", "ch,\n"),
    "leading column": "".join("," + line for line in CLEAN.splitlines(keepends=True)),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",Zürich", ', "Zürich"'),
    "shouted": CLEAN.upper(),
    "not available": CLEAN.replace(",,", ",#N/A,"),
    "question mark": CLEAN.replace(",,", ",?,"),
    "money": CLEAN.replace("215000", '"$215,000"').replace("1250000", '"$1,250,000"'),
}


def write(tmp_path, text, name="table.csv", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(text.encode(encoding))
    return path


def assert_is_clean(table):
    """Both a schema of its own and the clean file's schema must read it rightly."""
    clean = list(csv.DictReader(io.StringIO(CLEAN)))
    for schema in Schema.infer(table), Schema.infer(clean):
        cells = schema.read(table)
        np.testing.assert_array_equal(cells.numbers, NUMBERS)
        assert cells.codes.tolist() == [[1], [0], [1]]
        assert not schema.dropped


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_file(tmp_path, variant):
    assert_is_clean(read_table(write(tmp_path, VARIANTS[variant])))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN + "Total,1465980,,\n", "total"),
        (CLEAN + ",Sum,221.75,\nAverage,488660,,\nPrices exclude tax\n", "3 rows .* total"),
        (CLEAN + "\nPrices exclude tax\nDraft\n", "2 rows .* note"),
        (CLEAN + "Source: land registry,,,\n", "note"),
        (CLEAN.replace("Oslo\n", "Oslo\nSubtotal,215980,,\n") + "Total,1465980,,\n", "total"),
        (CLEAN.replace("Oslo\n", "Oslo\nsold,price,area,town\n"), "copy of the header"),
        (CLEAN.replace("town\n", "town\n,$,m²,\n"), "units"),
        (CLEAN.replace("Oslo\n", "Oslo\n\n,,,\n  \n"), "3 rows .* empty cells"),
        (GERMAN + "Total;1.465.980;221,75;\n", "total"),
        (CLEAN + "Median,215000,110.9,#NUM!\n", "total"),
        (CLEAN + "Total,,,\n", "total"),
    ],
)
def test_rows_that_are_no_data_are_left_out_with_a_note(tmp_path, text, note):
    with pytest.warns(UserWarning, match=note):
        assert_is_clean(read_table(write(tmp_path, text)))


@pytest.mark.parametrize(
    "text",
    [
        "name,land,sales\nShell,UK,380\nBP,UK,240\nEni,IT,130\nTotal,FR,260\n",
        "quality,area,price\nGood,80,\nPoor,50,\nFine,120,\nAverage,64,\n",
        "quality,rooms,town\nGood,2,Bern\nPoor,3,Oslo\nFine,4,Bern\nAverage,3,Bern\n",
        "step,time\nMax,3\nMin,4\nSort,9\nSum,2\n",
        "resection,age\nTotal,50\nSubtotal,61\nBiopsy,70\nSubtotal,44\nPartial,58\nTotal,39\n",
    ],
)
def test_a_real_row_named_like_a_total_is_kept(tmp_path, text):
    with pytest.warns(UserWarning, match="Kept"):
        assert read_table(write(tmp_path, text)).num_rows == text.count("\n") - 1


@pytest.mark.parametrize(
    "text",
    [
        "title,score\nUp,\nAlien,\nMission: Impossible,\nJaws,\nHeat,\n",
        "a,b\n-,-\n1,2\n3,4\n5,6\n",
        "0,1\n3,4\n0,1\n5,6\n7,7\n",
    ],
)
def test_a_real_row_like_a_note_units_or_the_header_is_kept(tmp_path, text):
    assert read_table(write(tmp_path, text)).num_rows == text.count("\n") - 1


def test_gzip_and_parquet(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(GERMAN.encode()))
    table = read_table(tmp_path / "t.csv.gz")
    assert_is_clean(table)
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert_is_clean(read_table(tmp_path / "t.parquet"))


def test_a_codec_that_is_not_for_text_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'hex' is not a text encoding"):
        read_table(write(tmp_path, CLEAN), encoding="hex")


def test_workbook_with_a_cover_a_title_and_a_margin(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "2024"])
    book.active.append(["none", "yet"])
    sheet = book.create_sheet("Data")
    for row in [
        [],
        ["Sales"],
        ["sold", "price", "area", "town"],
        [datetime.date(2024, 1, 2), 215000, 81.5, "Zürich"],
        [datetime.date(2024, 3, 25), "980", "NA", "Oslo"],
        [],
        [datetime.date(2024, 11, 7), 1250000, 140.25, "Zürich"],
    ]:
        sheet.append([None, *row])
    book.save(path := tmp_path / "t.xlsx")
    with pytest.warns(UserWarning, match="empty"), pytest.warns(UserWarning, match="'Data'"):
        assert_is_clean(read_table(path))
    assert read_table(path, sheet="Sheet").to_pylist() == [{"Notes": "none", "2024": "yet"}]
    with pytest.raises(ValueError, match=r"no sheet 'Other'.*'Data'"):
        read_table(path, sheet="Other")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_asked_for(tmp_path, encoding):
    path = write(tmp_path, CLEAN, encoding=encoding)
    with pytest.raises(ValueError, match=f"--encoding {encoding}"):
        read_table(path)
    assert_is_clean(read_table(path, encoding=encoding))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("a,b\n#1,007\n", {"a": ["#1"], "b": ["007"]}),
        ("a,b,c\n1,2,3\n4\n", {"a": ["1", "4"], "b": ["2", ""], "c": ["3", ""]}),
        ("a,,a\n1,2,3\n", {"a": ["1"], "unnamed 2": ["2"], "a (2)": ["3"]}),
        (",a\n0,5\n1,6\n", {"unnamed 1": ["0", "1"], "a": ["5", "6"]}),
        ("a\n1,5\n2,5\n3\n", {"a": ["1,5", "2,5", "3"]}),
        ("full name\nA B\nC D\n", {"full name": ["A B", "C D"]}),
        ('a,b\n\'x,5" pipe\ny\',"1\n2"\n', {"a": ["'x", "y'"], "b": ['5" pipe', "1\n2"]}),
        ("land,2019,2020\nNo,1,2\n", {"land": ["No"], "2019": ["1"], "2020": ["2"]}),
        ("a,b\nx;y;z,1\nu;v;w,2\n", {"a": ["x;y;z", "u;v;w"], "b": ["1", "2"]}),
        ("a,b\nA B,1\nC D,2\nE F,\n", {"a": ["A B", "C D", "E F"], "b": ["1", "2", ""]}),
        ("a,b\nMean,1\nMax,2\nMean,3\n", {"a": ["Mean", "Max", "Mean"], "b": [*"123"]}),
        ("a;b\n1,5;2,5\n", {"a": ["1,5"], "b": ["2,5"]}),
        ("a,b,c\nx,1,\n2,3,4\n3,4,5", {"a": [*"x23"], "b": [*"134"], "c": ["", "4", "5"]}),
        ("a,b,c\nx,,\n2,3,4\n3,4,5", {"a": [*"x23"], "b": ["", "3", "4"], "c": ["", "4", "5"]}),
    ],
)
def test_cells_come_through_as_written(tmp_path, text, columns):
    assert read_table(write(tmp_path, text)).to_pydict() == columns


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.text("ab,;\t|\"'\n#", max_size=5), min_size=2, max_size=2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, delimiter):
    rows = [[str(number), *row] for number, row in enumerate(rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["n", "p", "q"], *rows])
    table = read_table(write(tmp_path_factory.getbasetemp(), text.getvalue()))
    assert [list(row.values()) for row in table.to_pylist()] == rows


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        ("t.csv", 'a,b\n1,2\n3,"x\n4,5\n', "line 3 starts a cell"),
        ("t.csv", 'a,b\n1,"x\n4,"y\n5,6\n', "line 2 starts a cell"),
        ("t.csv", "a,b\n1,2\n".encode("utf-16-le").decode(), "--encoding utf-16.*utf-16-le"),
        ("t.csv", "", "no rows"),
        ("t.csv", "a,b\n,\n", "no rows"),
        ("t.csv.gz", CLEAN, "Cannot read"),
        ("t.parquet", CLEAN, "Cannot read"),
        ("t.xlsx", CLEAN, "Cannot read"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read_table(write(tmp_path, text, name))


def test_a_path_is_never_a_pattern(tmp_path):
    write(tmp_path, "a\n1\n", "t1.csv")
    assert read_table(write(tmp_path, "a\n2\n", "t[1].csv"))["a"].to_pylist() == ["2"]
    with pytest.raises(ValueError, match="does not exist"):
        read_table(tmp_path / "*.csv")


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "MAX_ROWS", 2)
    with pytest.raises(ValueError, match="limits are 2 rows"):
        read_table(write(tmp_path, CLEAN))


class TestLargeFiles:
    BODY = "Title\n\nid,x,y\n" + "".join(f"0{n}.50,{n}.25,{n}.5\n" for n in range(300))

    @pytest.fixture(autouse=True)
    def lower_the_thresholds(self, monkeypatch):
        monkeypatch.setattr(delimited, "_HEAD_SIZE", 100)
        monkeypatch.setattr(delimited, "_TEXT_BUDGET", 1000)
        monkeypatch.setattr(delimited, "_BATCH_CELLS", 90)

    def test_decimals_shrink_unless_verbatim(self, tmp_path):
        table = read_table(write(tmp_path, self.BODY + "1,NA,2\n"), verbatim=["ID"])
        assert table["id"][3].as_py() == "03.50"
        assert table["x"].to_pylist() == [n + 0.25 for n in range(300)] + [None]

    def test_a_late_short_row_and_a_late_word_are_kept(self, tmp_path):
        table = read_table(write(tmp_path, self.BODY + "1,many\n"))
        assert table["x"].to_pylist() == [f"{n}.25" for n in range(300)] + ["many"]
        assert table["y"].type == pa.float64()

    @pytest.mark.parametrize("ending", ["1,2,3,4\n", '1,2,"3\n4,5,6\n'])
    def test_a_late_bad_row_is_named(self, tmp_path, ending):
        with pytest.raises(ValueError, match="line 304"):
            read_table(write(tmp_path, self.BODY + ending))
