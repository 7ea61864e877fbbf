import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxregime as jxr
from jaxregime.tables import reading

CLEAN = "Date,Close,Volume\n2020-01-02,1234.5,7\n2020-01-03,-2.25,\n2020-01-13,3,9\n"
SAVED = {
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a gap in mixed case": CLEAN.replace("-2.25,", "-2.25,N/a"),
    "tabs": CLEAN.replace(",", "\t"),
    "titles and empty rows": "Prices, daily\n\nSource: exchange,,\n" + CLEAN.replace("7\n", "7\n,,\n\n"),
    "German": "Date;Close;Volume\n02.01.2020;1.234,5;7\n03.01.2020;-2,25;\n13.01.2020;3;9\n",
    "American, newest first": 'Date,Close,Volume\n1/13/20,$3,9\n1/3/20,($2.25),N/A\n1/2/20,"$1,234.50",7\n',
    "month names": 'Date,Close,Volume\n"Jan 2, 2020",1234.5,7\n03-Jan-2020,-2.25,.\n13 January 2020,3,9\n',
    "zones": CLEAN.replace("2,", "2 00:00:00+09:00,")
    .replace("03,", "03 00:00:00-05:00,")
    .replace("13,", "13 00:00:00Z,"),
    "yfinance": CLEAN.replace("Date", "Price").replace("me\n", "me\nTicker,X,X\nDate,,\n"),
    "spreadsheet days": "Date,Close,Volume\n43832,1234.5,7\n43833,-2.25,\n43843,3,9\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prices.csv").write_bytes(text.encode(encoding))
    return jxr.read_table(tmp_path / "prices.csv")


@pytest.mark.parametrize("text", [CLEAN, *SAVED.values()], ids=["clean", *SAVED])
def test_a_file_as_people_save_it_gives_the_clean_table(tmp_path, text):
    table = read(tmp_path, text)
    assert (table.index.name, *table.columns) == ("Date", "Close", "Volume")
    assert table.index.tolist() == list(pd.to_datetime(["2020-01-02", "2020-01-03", "2020-01-13"]))
    np.testing.assert_array_equal(table, [[1234.5, 7], [-2.25, np.nan], [3, 9]])


@given(
    st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5),
    st.sampled_from([",.", ";,", "\t.", "\t,"]),
    st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%Y%m%d"]),
)
def test_what_pandas_writes_reads_back(tmp_path, values, marks, spelling):
    frame = pd.DataFrame(
        {"x": [*values, 0.5]}, pd.date_range("1999-12-28", periods=len(values) + 1, name="date")
    )
    table = read(tmp_path, frame.to_csv(sep=marks[0], decimal=marks[1], date_format=spelling))
    assert table["x"].to_dict() == frame["x"].to_dict()


def test_rows_without_dates_keep_their_order_and_their_text(tmp_path):
    table = read(tmp_path, "mood,x\n=1+1,2\nmay be,1\n")
    assert table.to_dict("list") == {"mood": ["=1+1", "may be"], "x": [2, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Date,x\n01/02/2020,1\n01/03/2020,2\n",
            "'01/02/2020' on line 2, which may have the day or the month",
        ),
        ("Date,x\n13/02/2020,1\n14/02/2020,1\n02/15/2020,2\n", "'02/15/2020' on line 4, which is not a date"),
        (CLEAN + ",4,4\n", "'Date' holds nothing on line 5"),
        (CLEAN.replace("-2.25", "closed"), "'Close' holds 'closed' on line 3, which is not a number"),
        ("a;b\n1.234;5\n2;6\n", "'1.234' on line 2, whose mark may be for decimals or for thousands"),
        (CLEAN + "2020-01-14,1,234,5\n", "Line 5 has 4 cells, and the header has 3"),
        ("a,a\n1,2\n", "More than one column is named 'a'"),
        ("2020-01-02,1.5\n2020-01-03,2\n", "Line 1 holds data where the header should be"),
        ("", "no rows under a header"),
    ],
)
def test_a_doubtful_file_gets_a_message(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"prices\.csv: .*{message}"):
        read(tmp_path, text)


def test_another_encoding_gets_a_message(tmp_path):
    with pytest.raises(ValueError, match="Save it as CSV UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


def test_vendors_files_read_as_saved(data_folder):
    paths = sorted((data_folder / "exports").iterdir())
    assert len(paths) == 6
    for table in map(jxr.read_table, paths):
        assert len(table) > 250
        assert table.index.to_series().diff().dt.days.dropna().between(1, 7).all()
        assert table.iloc[:, 0].pct_change().abs().max() < 0.5


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
@pytest.mark.parametrize("as_text", [False, True])
def test_spreadsheets_and_parquet_give_the_clean_table(tmp_path, ending, as_text):
    clean, path = read(tmp_path, CLEAN), tmp_path / f"prices.{ending}"
    saved = clean.iloc[::-1].reset_index()
    if as_text:
        saved = saved.assign(Date=saved["Date"].dt.strftime("%d.%m.%Y"), Close=["3", "-2.25", "$1,234.50"])
    if ending == "xlsx":
        with pd.ExcelWriter(path) as book:
            saved.to_excel(book, index=False, startrow=2)
            book.sheets["Sheet1"]["A1"] = "Daily prices"
    else:
        saved.to_parquet(path)
    pd.testing.assert_frame_equal(jxr.read_table(path), clean, check_index_type=False, check_dtype=False)


def test_a_sheet_is_never_guessed_and_a_stray_word_is_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"x": [1.5, 2.5]}).to_excel(book, sheet_name="one", index=False)
        pd.DataFrame({"x": [1.5, "closed", 2]}).to_excel(book, sheet_name="two", index=False)
    with pytest.raises(ValueError, match="'one', 'two' all hold cells"):
        jxr.read_table(path)
    assert jxr.read_table(path, sheet="one")["x"].tolist() == [1.5, 2.5]
    with pytest.raises(ValueError, match="'x' holds 'closed' on line 3"):
        jxr.read_table(path, sheet="two")


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
def test_a_file_of_another_kind_than_its_ending_gets_a_message(tmp_path, ending):
    (path := tmp_path / f"prices.{ending}").write_text(CLEAN)
    with pytest.raises(ValueError, match=rf"prices\.{ending}: .*not a (spreadsheet|parquet)"):
        jxr.read_table(path)


def test_a_table_past_the_limits_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_COLUMNS", 2)
    with pytest.raises(ValueError, match="3 columns; the limit is 2"):
        read(tmp_path, CLEAN)
    zeros = pd.DataFrame({"x": np.zeros(5000)})
    zeros.to_excel(tmp_path / "packed.xlsx", index=False)
    zeros.to_parquet(tmp_path / "packed.parquet")
    monkeypatch.setattr(reading, "MOST_BYTES", 39_000)
    for path in tmp_path.glob("packed.*"):
        with pytest.raises(ValueError, match="past the limit"):
            jxr.read_table(path)
