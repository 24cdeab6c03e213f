import datetime
import gzip
import io
import pickle
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxcdf import JaxcdfWarning
from jaxcdf.cli.files.reader import ReadOptions, read_table

NAMES = ["größe", "y"]
EXPECTED = [[1234.5, -2.0], [0.25, np.nan], [3.0, 0.001]]
CLEAN = "größe,y\n1234.5,-2\n0.25,\n3,1e-3\n"


def read_content(tmp_path, content, names=NAMES, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, names, ReadOptions(**options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,\n", ",\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in ("\t", "|", ";", " , ")),
        "sep=;\ngröße;y\n1.234,5;-2\n0,25;NA\n3;0,001\n",
        'Survey of größe, y and 5" pipes\n\n' + CLEAN,
        ' Größe ,Y,note\n"1,234.5",−2,"two\nlines"\n.25,#N/A,\n+3,0.001\n',
        "größe\ty\n€ 1 234,5\t(2)\n€ 0,25\t-\n€ 3\t0,001\n",
        "größe   y\n1234.5  -2\n0.25    .\n3       0.001\n",
    ],
)
def test_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    np.testing.assert_array_equal(
        read_content(tmp_path, content).to_numpy(float, na_value=np.nan), EXPECTED
    )


def test_every_digit_is_kept(tmp_path):
    values = np.random.default_rng(0).normal(size=200)
    text = "a,b\n" + "".join(f"{v!r},{2**60 + k}\n" for k, v in enumerate(values.tolist()))
    table = read_content(tmp_path, text, ["a", "b"])
    assert table.a.tolist() == values.tolist()
    assert table.b.tolist() == [2**60 + k for k in range(200)]


def test_workbooks_and_parquet(tmp_path):
    frame = pd.DataFrame(EXPECTED, columns=["Größe ", "y"])
    frame.to_parquet(tmp_path / "a.parquet")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"notes": ["none"]}).to_excel(workbook, sheet_name="about")
        frame.astype(object).replace({0.25: "0,25"}).to_excel(
            workbook, sheet_name="data", startrow=3, startcol=1
        )
    for name in ("a.parquet", "a.xlsx"):
        np.testing.assert_array_equal(
            read_table(tmp_path / name, NAMES, ReadOptions()).astype(float), EXPECTED
        )
    with pd.ExcelWriter(tmp_path / "b.xlsx") as workbook:
        frame.to_excel(workbook, sheet_name="one")
        frame.assign(y=[1, "?!", 2]).to_excel(workbook, sheet_name="two")
    with pytest.raises(ValueError, match="--sheet"):
        read_table(tmp_path / "b.xlsx", NAMES, ReadOptions())
    with pytest.raises(ValueError, match="Row 3, column 'y'"):
        read_table(tmp_path / "b.xlsx", NAMES, ReadOptions(sheet="two"))


def test_typed_cells_keep_their_values(tmp_path):
    days = pd.to_datetime(["2026-04-03", None, "2026-01-25"])
    frame = pd.DataFrame({"day": days, "y": [Decimal("1.5"), None, 2]})
    frame.assign(y=frame.y.map(Decimal, na_action="ignore")).to_parquet(tmp_path / "a.parquet")
    frame.astype({"y": float}).assign(n=1).to_excel(tmp_path / "a.xlsx")
    for name in ("a.parquet", "a.xlsx"):
        table = read_table(tmp_path / name, ["day", "y"], ReadOptions())
        assert pd.DatetimeIndex(table.day).equals(days)
        np.testing.assert_array_equal(table.y.astype(float), [1.5, np.nan, 2])


@pytest.mark.parametrize(
    "style",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y %H:%M",
        "%d-%b-%Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%d%b%Y:%H:%M:%S",
        "%A, %d %B %Y %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_spellings_of_dates(tmp_path, style):
    days = [datetime.datetime(2026, 4, 3), datetime.datetime(2026, 1, 25)]
    text = "day;y\n" + "".join(f"{day:{style}};1\n" for day in days)
    assert read_content(tmp_path, text, ["day", "y"]).day.tolist() == days


@pytest.mark.parametrize(
    ("content", "message", "option", "first"),
    [
        ("a;b\n1,234;1\n2,500;2\n", "'1,234' is ambiguous.*--decimal", {"decimal": ","}, 1.234),
        ('a,b\n"1,234",1\n999,2\n', "'1,234' is ambiguous.*--decimal", {"decimal": "."}, 1234),
        ("a;b\n1.234;1\n2.500;2\n", "--decimal", {"decimal": ","}, 1234),
        (
            "a,b\n24-01-15,1\n24-02-16,2\n",
            "order ymd",
            {"date_order": "ymd"},
            pd.Timestamp("2024-01-15"),
        ),
        (
            "a,b\n24/01/15,1\n24/02/16,2\n",
            "order dmy",
            {"date_order": "dmy"},
            pd.Timestamp("2015-01-24"),
        ),
        (
            "a,b\n03/04/2026,1\n05/04/2026,2\n",
            "--date-order",
            {"date_order": "dmy"},
            pd.Timestamp("2026-04-03"),
        ),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(tmp_path, content, message, option, first):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content, ["a", "b"])
    assert read_content(tmp_path, content, ["a", "b"], **option).a.iloc[0] == first


@pytest.mark.parametrize(
    ("content", "first"),
    [("a,b\n1.234,1\n", 1.234), ("a;b\n1.234;0,5\n", 1234), ("a;b\n1,234;0,5\n", 1.234)],
)
def test_rest_of_the_file_can_settle_the_decimal_mark(tmp_path, content, first):
    assert read_content(tmp_path, content, ["a", "b"]).a.iloc[0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n\na,b\n1,2\n\n3,<5\n", "Row 6, column 'b': '<5'"),
        ("a,b\n1,2\n3,inf\n", "Row 3, column 'b'"),
        ("a;b\n1.5;2\n2.5;2\n3,5;4\n", "Row 4, column 'a'"),
        ("a,b\n$1,2\n$2,2\n€3,4\n", "Row 4, column 'a'"),
        ("a,b\n1,5,2,5\n", "Row 2 has 4 cells"),
        ('a,b\n1,"2\n3,4\n', "quote"),
        ("a,b\n2026-01-05,1\n2026-13-01,1\n", "Row 3, column 'a'.*not a date"),
        ("a,b\n25/01/2026,1\n26/01/2026,1\n01/27/2026,1\n", "Row 4, column 'a'.*not a date"),
        ("a,b\n2026-01-05 10:00 CET,1\n", "Row 2, column 'a'.*'CET'"),
        ("a,b\n5 Jan 2026 10:00 PM EST,1\n", "Row 2, column 'a'.*'EST'"),
        ("a,b\n2026-01-05 10:00Z,1\n2026-01-05 11:00,1\n", "Row 3, column 'a'.*time zone"),
        ("a,b\n25/01/24,1\n31/02/24,1\n", "--date-order"),
        ("Subject ID a b c\n1 10 5 77\n2 20 7 78\n", "Row 2 has 4 cells.*5 words"),
        ("id a b c\n1 10 5 77\n2 7 78\n", "Row 3 has 3 cells"),
        ("id a c b\n1 10 New York 7\n2 20 San Jose 8\n", "Row 2 has 5 cells"),
        ("a b\n10 5 77\n20 7 78\n", "Row 2 has 3 cells"),
        ("id\t\ta\tb\tc\n1\t\t2\t3\t4\nlong label\t5\t6\t7\n", "Row 3 has 4 cells"),
        ("# b against a\n# a b c\n1 2 3\n4 5 6\n", "could both be the header"),
        ("1 2\n3 4\n", "no header row.*V1 to V2"),
        ("a bb\n1 2\n", "Did you mean 'bb'"),
        ("a,bb\n1,2\n", "Did you mean 'bb'"),
        ("a,b,b\n1,2,3\n", "More than one"),
        ("a,b\n", "no rows"),
        ("", "no header"),
    ],
)
def test_bad_file_is_reported_with_its_row(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content, ["a", "b"])


def test_labels_stay_text_and_one_bad_number_is_not_a_label(tmp_path):
    text = "code,word,size\n007,none,1\n1e5,some,2\nNA,some,x\n"
    table = read_content(
        tmp_path, text, ["code", "word"], categorical=["code"], may_be_labels=["word"]
    )
    assert table.to_numpy().tolist() == [["007", "none"], ["1e5", "some"], ["NA", "some"]]
    with pytest.raises(ValueError, match="Row 4"):
        read_content(tmp_path, text, ["size"], may_be_labels=["size"])


def test_file_past_the_limit_is_rejected_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        read_table(tmp_path / "big.csv", NAMES, ReadOptions())


FRAME = pd.DataFrame(
    {
        "id": [7, 8, 9],
        "a": [10, np.nan, 300],
        "place": ["New York", "Rome", "San Jose"],
        "b": [0.5, -12.25, 3],
    }
)
PAIRS = FRAME[["a", "b"]].to_numpy()


def save_with_numpy(**options):
    np.savetxt(stream := io.StringIO(), np.c_[PAIRS, [77, 78, 79]], **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        save_with_numpy(header="a b c"),
        save_with_numpy(header="a b c", comments="#", fmt="%9.3f", footer="the very end"),
        save_with_numpy(header="a table of a and b\na b c", comments="% "),
        save_with_numpy(header="a,b,c", delimiter=",", footer="done, at last"),
        save_with_numpy(header="a, b, c", delimiter=","),
        save_with_numpy(header="a b c", delimiter="\t"),
        save_with_numpy(header="a\tb\tc", delimiter="\t", comments="#\t"),
        "# b against a\n" + save_with_numpy(header="a b c", comments=""),
        FRAME.to_csv(sep=" "),
        FRAME.to_csv(sep=" ", index=False),
        FRAME.to_string(),
        FRAME.to_string(index=False, na_rep=""),
        FRAME.rename(columns={"id": "Subject ID"}).to_string(index=False),
        "# a b\n1 10 0.5\n2 NA -12.25\n3 300 3\n",  # the mark is the first column's name
        "#,a,b\n#1,10,0.5\n#2,,-12.25\n#3,300,3\n",
        "# id,a,b\n1,10,0.5\n# 9,9,9\n2,,-12.25\n3,300,3\n",
        "id a b\n#1 10 0.5\n# a remark\n#2 NA -12.25\n#3 300 3\n",
        "Subject ID  a    b\n1           10   0.5\n2                -12.25\n3           300  3\n",
        # R's write.table and print
        '"a" "t" "b"\n"4" 10 2026-01-05 10:00:00 0.5\n"6" NA NA -12.25\n"9" 300 NA 3\n',
        '"s" "a" "b"\n"5\\" pipe" 10 0.5\n"two words" NA -12.25\n"" 300 3\n',
        "a b\n1 10 0.5\n2 NA -12.25\n3 300 3\n",
        '"a"\t"b"\n"p"\t10\t0.5\n"q"\t\t-12.25\n"r"\t300\t3\n',
        "            a      b\nMazda RX4  10   0.50\nValiant    NA -12.25\nFiat 128  300   3.00\n",
        # MATLAB's fprintf and disp
        "%a b\n   1.0e+01   5.0e-01\n       NaN  -1.225e+01\n   3.0e+02   3.0e+00\n",
        "   a      b   \n  ___   ______\n\n   10      0.5\n  NaN   -12.25\n  300        3\n",
        'a,"note\n(free text)",b\n10,,0.5\n,,-12.25\n300,,3\n',
        'a,note,b\n10,"' + "long " * 50_000 + '",0.5\n,,-12.25\n300,,3\n',
    ],
    ids=lambda content: content[:30],
)
def test_text_from_other_software_keeps_its_columns(tmp_path, content):
    table = read_content(tmp_path, content, ["a", "b"])
    np.testing.assert_array_equal(table.to_numpy(float, na_value=np.nan), PAIRS)


@pytest.mark.parametrize(
    "options", [{}, {"delimiter": ","}, {"header": "no names", "fmt": "%8.2f"}]
)
def test_columns_without_a_header_are_numbered(tmp_path, options):
    table = read_content(tmp_path, save_with_numpy(**options), ["V1", "V2"])
    np.testing.assert_array_equal(table.to_numpy(float, na_value=np.nan), PAIRS)


def test_name_of_two_words_above_its_column(tmp_path):
    text = FRAME.rename(columns={"a": "body mass"}).to_string(index=False)
    np.testing.assert_array_equal(
        read_content(tmp_path, text, ["body mass", "b"]).astype(float), PAIRS
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8", "UTF8"])
def test_named_encoding_with_a_byte_order_mark(tmp_path, encoding):
    table = read_content(tmp_path, '"größe",y\n1,2\n'.encode("utf-8-sig"), encoding=encoding)
    assert table.to_numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "tar.gz", "dta", "feather"])
def test_packed_and_binary_files_by_name_and_on_standard_input(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"data.{suffix}"
    {"dta": FRAME.to_stata, "feather": FRAME.to_feather}.get(suffix, FRAME.to_csv)(path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    for source in (path, type(path)("-")):
        table = read_table(source, ["a", "b"], ReadOptions())
        np.testing.assert_array_equal(table.to_numpy(float, na_value=np.nan), PAIRS)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_metadata_and_directories_are_ignored(tmp_path, archive_format):
    root = tmp_path / "root"
    for name in ("__MACOSX/data/._a.csv", "data/._a.csv", "data/.DS_Store", "data/a.csv"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(CLEAN.encode() if name == "data/a.csv" else b"\0\5\x16\7")

    def read_archive():
        path = shutil.make_archive(tmp_path / "archive", archive_format, root)
        return read_table(Path(path), NAMES, ReadOptions())

    np.testing.assert_array_equal(read_archive().to_numpy(float, na_value=np.nan), EXPECTED)
    (root / "b.csv").write_text(CLEAN, encoding="utf-8")
    with pytest.raises(ValueError, match="exactly one file, not 2"):
        read_archive()


def test_stata_codes_that_share_a_label_stay_distinct(tmp_path):
    frame = pd.DataFrame({"school": [1, 2, 3, np.nan], "y": 1.0})
    labels = {"school": {1: "North", 2: "Other", 3: "Other"}}
    frame.to_stata(tmp_path / "a.dta", value_labels=labels, version=118)
    table = read_table(tmp_path / "a.dta", list(frame), ReadOptions(categorical=["school"]))
    assert table.school.dropna().tolist() == ["North", "Other (2)", "Other (3)"]


def test_text_that_is_unique_per_row_is_not_read_as_labels(tmp_path):
    content = "x,y\n" + "".join(f"{k}.5 kg,{k}\n" for k in range(30))
    with pytest.raises(ValueError, match=r"'0\.5 kg' is not a number"):
        read_content(tmp_path, content, ["x", "y"], may_be_labels=["x"])


def test_stata_keeps_its_precision_and_labels(tmp_path):
    frame = pd.DataFrame({"sex": [1, 2], "age": [30, 99], "y": np.float32([0.1, 0.7])})
    labels = {"sex": {1: "f", 2: "m"}, "age": {99: "99 or more"}}
    frame.to_stata(tmp_path / "a.dta", value_labels=labels, version=118)
    table = read_table(tmp_path / "a.dta", list(frame), ReadOptions(may_be_labels=["sex", "age"]))
    assert table.sex.tolist() == ["f", "m"] and table.age.tolist() == [30, 99]
    assert table.y.dtype == "float32"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(FRAME), "a Python pickle"),
        (gzip.compress(b"X\n\0\0\0\3"), "an R data file"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged"),
        (b"PAR1\x15" + bytes(50), "not a readable Parquet"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (np.arange(500.0).tobytes(), "binary"),
    ],
    ids=range(6),
)
def test_other_binary_files_get_a_short_message(tmp_path, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_content(tmp_path, content)
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("15-Jan-69", "1969-01-15"),
        ("Jan 15, 68", "2068-01-15"),
        ("15/01/69", "1969-01-15"),
        ("99-01-15", "1999-01-15"),
        ("3rd Sept 2026 12:30 a.m.", "2026-09-03 00:30"),
        ("2026-01-13 13:00 UTC+02:00", "2026-01-13 11:00"),
        ("2026-01-13 13:00 GMT-5", "2026-01-13 18:00"),
        ("13 Jan 2026 13:00:00 GMT+0530 (India Standard Time)", "2026-01-13 07:30"),
        ("2026-01-13T13:00:00.25-03", "2026-01-13 16:00:00.25"),
    ],
)
def test_centuries_and_offsets(tmp_path, written, expected):
    assert read_content(tmp_path, f"a;b\n{written};1\n", ["a", "b"]).a.tolist() == [
        pd.Timestamp(expected)
    ]


def test_final_total_is_no_observation(tmp_path):
    with pytest.warns(JaxcdfWarning, match="totals from row 5"):
        table = read_content(tmp_path, "who,a,b\np,1,2\nq,3,4\nr,5,6\nTotal,9,12\n", ["a", "b"])
    assert table.a.tolist() == [1, 3, 5]
    assert len(read_content(tmp_path, "kind,a,b\n" + "part,1,2\ntotal,3,4\n" * 3, ["a", "b"])) == 6
