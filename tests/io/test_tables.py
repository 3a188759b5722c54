"""Tables as people save them give the clean file's sequences, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import hmmfix as hf
from hmmfix.io.write import results, writers

CLEAN = """day,user id,value,event
2024-02-03,b,-0.75,open
2024-01-15,a,1.5,open
2024-01-02,a,1234.25,close
2024-03-20,b,,
"""
EXPECTED = [[[-0.75, "open"], [np.nan, None]], [[1234.25, "close"], [1.5, "open"]]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(spelling):
    return re.sub(r"2024-..-..", lambda day: f"{datetime.date.fromisoformat(day[0]):{spelling}}", CLEAN)


SAME = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "title": "Events, by user\n\n" + CLEAN,
    "padded title": "Report,,,\nExported,today,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("open\n", "open\n\n,,,\n  \n") + ",,,\n\n",
    "other names": CLEAN.replace("day,user id,value", " Day,USER_ID,Value "),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separators": re.sub(r"(?m)^(2024.*)$", r"\1,", CLEAN),
    "minus sign": CLEAN.replace("-0.75", "\u22120.75"),
    "NA": CLEAN.replace("b,,", "b,NA,"),
    "day first": dated("%d.%m.%Y"),
    "month first": dated("%m/%d/%y %I:%M %p"),
    "month names": dated("%d %b %Y"),
    "offsets": dated("%Y-%m-%dT10:00:00.5+02:00"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, columns=("value", "event"), **settings):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        if "user" in str(content).lower():
            settings = {"group": "user id", "order_by": "day", **settings}
        return hf.read_table(tmp_path / "t.csv", columns, **settings)

    return read


def assert_sequences(data, expected):
    np.testing.assert_equal([sequence.tolist() for sequence in data.sequences], expected)


@pytest.mark.parametrize("form", SAME)
def test_the_same_table_saved_another_way(read, form):
    data = read(SAME[form])
    assert_sequences(data, EXPECTED)
    assert (data.names, data.num_observations) == (["b", "a"], 3)


def test_gzip_and_parquet(read, tmp_path):
    assert_sequences(read(gzip.compress(CLEAN.encode()), group="user id", order_by="day"), EXPECTED)
    table = {
        "day": [datetime.date(2024, *day) for day in ((2, 3), (1, 15), (1, 2), (3, 20))],
        "user": [7, 3, 3, 7],
        "value": [-0.75, 1.5, 1234.25, None],
        "event": pa.array(["open", "open", "close", None]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(pa.table(table), tmp_path / "t.parquet")
    assert_sequences(
        hf.read_table(tmp_path / "t.parquet", ["value", "event"], group="user", order_by="day"), EXPECTED
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Title\n\n" + CLEAN.replace("\n2024-01-15", "\n\n,,,\n2024-01-15").replace("1.5", "#DIV/0!"),
            "line 7, column 'value': '#DIV/0!'",
        ),
        (CLEAN.replace("1.5", "1,5"), "line 3: the row has 5 cells"),
        (CLEAN.replace("1.5", "inf"), "line 3, column 'value': the value is infinite"),
        (CLEAN.replace(".5,", ".5%,").replace("25,", "25%,"), "'1.5%' is not a number"),
        (CLEAN.replace("close", "NA"), "line 4, column 'event': 'NA' may be a label or a gap"),
        (CLEAN.replace("close", '"close'), "line 4: a quote is opened"),
        (CLEAN.replace(",a,1.5", ",,1.5"), "line 3, column 'user id': the cell is empty"),
        (CLEAN.replace("2024-01-15", "soon"), "line 3, column 'day': the date does not fit"),
        (CLEAN + "Total,,1235,\n", "line 6: 'Total' marks a row of totals"),
        (CLEAN + CLEAN, "line 6: the header comes again"),
        (
            CLEAN.replace("value", "price"),
            "no column named 'value'; its columns are 'day', 'user id', 'price'",
        ),
        (CLEAN.replace("day", "value"), "no column named 'day'"),
        ("value,value,event\n1,2,a\n", "more than one column named 'value'"),
        ("value;event\n1.234;a\n12;b\n", "'1.234' may be 1.234 or 1234"),
        ('value,event\n"1,234",a\n12,b\n', "'1,234' may be 1.234 or 1234"),
        ("day,user id,value,event\n01/02/2024,a,1,x\n02/01/2024,a,2,y\n", "--date-format '%d/%m/%Y' or"),
        (CLEAN.partition("\n")[0], "no rows below its header"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_an_inch_mark_neither_hides_an_open_quote_nor_passes_for_one(read):
    with pytest.raises(ValueError, match="line 3: a quote is opened"):
        read('x,note\n1,a 5" nail\n2,"b\n3,c\n', "x")
    assert_sequences(read('x,note\n1,a 5" nail\n2,"b\nc"\n', "x"), [[1, 2]])


def test_a_bad_cell_is_placed_after_a_very_long_one(read):
    with pytest.raises(ValueError, match="row 4, column 'x': 'oops'"):
        read(f"x,note\n1,a\n2,{'a' * 200_000}\n3,c\noops,d\n", "x")


def test_settings_settle_each_doubt(read):
    assert_sequences(read("value;x\n1.234;a\n12;b\n", "value", decimal=","), [[1234, 12]])
    assert_sequences(read("value;x\n1.234;a\n12;b\n", "value", decimal="."), [[1.234, 12]])
    assert_sequences(read("x\nNA\nEU\n", "x", missing=""), [["NA", "EU"]])
    assert_sequences(read("x\nNA\nEU\n", "x", missing="NA"), [[None, "EU"]])
    assert_sequences(read("x\n-999\n2\n", "x", missing="-999"), [[np.nan, 2]])
    dates = "day,x\n01/02/2024,1\n02/01/2024,2\n"
    assert_sequences(read(dates, "x", order_by="day", date_format="%d/%m/%Y"), [[2, 1]])


@pytest.mark.parametrize("content", ["x\n1.5\n\n2\n\n", 'x\n1.5\n""\n2', "x\n1,5\n\n2,0\n", "1.5\n\n2\n"])
def test_an_empty_cell_of_a_lone_column_is_missing_and_not_dropped(read, content):
    assert_sequences(read(content, None), [[1.5, np.nan, 2]])


def test_an_empty_row_of_a_table_with_no_keys_is_a_missing_step(read):
    assert_sequences(read("x,y\n1,2\n,\n3,4\n", ["x", "y"]), [[[1, 2], [np.nan, np.nan], [3, 4]]])


def test_columns_need_naming_only_where_there_is_a_choice(read):
    assert_sequences(read("id,tag\n007,a\n7,b\n007,c\n", None, group="id"), [["a", "c"], ["b"]])
    assert_sequences(read("1.5,2,3\n4,5,6\n", None), [[[1.5, 2, 3], [4, 5, 6]]])
    with pytest.raises(ValueError, match="--column: 'id', 'tag'"):
        read("id,tag\n1,a\n", None)
    with pytest.raises(ValueError, match="also among its values"):
        read("open\nclose\nopen\n", None)
    with pytest.raises(ValueError, match="may be a header"):
        read("0\n1.5\n2.5\n", None)


def test_numbers_order_rows_by_value_to_the_last_digit(read):
    assert_sequences(read("t,x\n10,1\n9,2\n9.5,3\n", "x", order_by="t"), [[2, 3, 1]])
    assert_sequences(read(f"t,x\n{10**18 + 1},1\n{10**18},2\n", "x", order_by="t"), [[2, 1]])


def test_small_whole_numbers_are_their_own_symbols_and_others_are_labels(read):
    assert_sequences(read("x\n1\n6\n", "x", kinds=["symbols"]), [[1, 6]])
    assert_sequences(read("x\n1\n-1\n", "x", kinds=["symbols"]), [["1", "-1"]])


def test_labels_that_differ_only_in_case_are_pointed_out(read):
    assert "'Open' and 'open'" in read("x\nopen\nOpen\n", "x").notes[0]


def test_a_file_is_matched_to_the_models_own_alphabet(read):
    model = hf.HMM([1], [[1]], hf.Categorical([[0.2, 0.3, 0.5]], ["z", "b", "a"]))
    assert read("x\na\n\nb\n", "x").encode(model)[0].tolist() == [2, -1, 1]
    with pytest.raises(ValueError, match="line 3: 'c' is none of the model's 3 symbols"):
        read("x\na\nc\n", "x").encode(model)


@pytest.mark.parametrize("spelling", ["2025-03-{}", "{}.03.2025", "Mar {} 2025", "2025-03-01T10:{}:00Z"])
def test_a_table_with_the_newest_row_first_is_not_read_backwards(tmp_path, spelling):
    def write(days):
        rows = (f"{spelling.format(day)},{day}.5,v1.2.{40 - day}\n" for day in days)
        (tmp_path / "t.csv").write_text("date,level,version\n" + "".join(rows))
        return tmp_path / "t.csv"

    assert hf.read_table(write([13, 14, 14, 20]), "level").sequences[0][0] == 13.5
    backwards = write([20, 14, 14, 13])
    with pytest.raises(ValueError, match="run backwards: pass --order-by 'date'"):
        hf.read_table(backwards, "level")
    assert hf.read_table(backwards, "level", order_by="date").sequences[0][0] == 13.5
    assert hf.read_table(backwards, "level", order_by="").sequences[0][0] == 20.5


@pytest.mark.parametrize("days", [("13/01/67", "13/01/70"), ("13/01/1999", "13/01/01")])
def test_a_year_whose_century_is_in_doubt_is_refused(tmp_path, days):
    (tmp_path / "t.csv").write_text("date,level\n" + "".join(f"{day},1.5\n" for day in days))
    with pytest.raises(ValueError, match="four"):
        hf.read_table(tmp_path / "t.csv", "level", order_by="date")


@pytest.fixture
def parquet(tmp_path):
    def read(table, **settings):
        pyarrow.parquet.write_table(pa.table(table), tmp_path / "t.parquet")
        return hf.read_table(tmp_path / "t.parquet", **settings)

    return read


LATIN = pa.array([b"caf\xe9", b"tea", b"tea"])


@pytest.mark.parametrize("cells", [LATIN, LATIN.view(pa.string()), LATIN.dictionary_encode()])
@pytest.mark.parametrize("use", ["columns", "group", "order_by"])
def test_a_parquet_column_that_is_not_utf8_is_named(parquet, cells, use):
    with pytest.raises(ValueError, match=r"t\.parquet: the column 'y' is not UTF-8"):
        parquet({"x": [1.5, 2, 3], "y": cells}, **{use: "y"})


def test_unused_bytes_in_parquet_are_refused_only_when_written_as_text(parquet, tmp_path):
    data = parquet({"x": [1.5, 2, 3], "id": LATIN}, columns="x")
    writers.write_table(tmp_path / "out.parquet", results.by_step(data, {}))
    with pytest.raises(ValueError, match="'id' is not UTF-8 text: write to a"):
        writers.write_table(tmp_path / "out.csv", results.by_step(data, {}))


def test_parquet_string_views_are_labels(parquet):
    assert_sequences(parquet({"x": pa.array(["a", "b", "a"], pa.string_view())}), [["a", "b", "a"]])


def test_a_key_of_nan_is_no_group(parquet):
    with pytest.raises(ValueError, match="row 2, column 'id': the cell is empty"):
        parquet({"id": [1, np.nan, 1], "x": [1.5, 2, 3]}, group="id")


def test_empty_rows_below_a_table_with_no_keys_are_no_steps(read):
    assert_sequences(read("x,y\n1,2\n3,\n,\n,\n", ["x", "y"]), [[[1, 2], [3, np.nan]]])


@pytest.mark.parametrize("layout", ["x\n{}\n{}\n", "x\ty\n{}\ta\n{}\tb\n"])
def test_points_between_thousands_do_not_pass_for_decimal_points(read, layout):
    with pytest.raises(ValueError, match=r"'1\.200' may be 1\.200 or 1200"):
        read(layout.format("1.200", "14"), "x")
    assert_sequences(read(layout.format("1.200", "14"), "x", decimal=","), [[1200, 14]])
    assert_sequences(read(layout.format("1.200", "14.000"), "x"), [[1.2, 14]])
    assert_sequences(read(layout.format("1.125", "14"), "x"), [[1.125, 14]])


def test_a_space_before_a_quoted_label_changes_nothing(read):
    assert_sequences(read('x, "y"\n1, "a"\n2, a\n', "y"), [["a", "a"]])


def test_a_models_decomposed_accents_match_a_files(read):
    model = hf.HMM([1], [[1]], hf.Categorical([[0.5, 0.5]], ["tea", "cafe\u0301"]))
    assert read("x\ncafe\u0301\ntea\ncaf\u00e9\n", "x").encode(model)[0].tolist() == [1, 0, 1]


@pytest.fixture
def named(tmp_path):
    def read(name, content, columns=None, **settings):
        (tmp_path / name).write_text(content)
        return hf.read_table(tmp_path / name, columns, **settings)

    return read


@pytest.mark.parametrize(
    "words",
    [['"', "yes", '"'], ["a", '"yes', "b", 'no"'], ['"', "a"], ['"a"b', '""', '"'], ['a"', "b", 'c"']],
)
@pytest.mark.parametrize("layout", ["{}\tX", "X\t{}", "X\t{}\t{}", "{}"])
def test_a_quotation_mark_in_a_tsv_is_a_value(named, words, layout):
    rows = [layout.format("word", "lemma"), *(layout.format(word, word) for word in words)]
    assert_sequences(named("t.tsv", "\n".join(rows), "word"), [words])


def test_a_tsv_that_a_spreadsheet_quoted_is_unquoted(named):
    words = ["two\nlines", 'say "hi"', "a\tb", "plain"]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        text = pd.DataFrame({"n": range(4), "word": words}).to_csv(sep="\t", quoting=quoting, index=False)
        assert_sequences(named("t.tsv", text, "word"), [words])


@pytest.mark.parametrize(
    ("name", "content"), [("t.csv", 'x,y\n"a,1\nb,2\n"c" d,3\n'), ("t.tsv", 'x\ty\n"\t1\nragged\n"\t3\n')]
)
def test_stray_quotes_never_swallow_rows(named, name, content):
    with pytest.raises(ValueError, match="line 2: a quote is opened"):
        named(name, content, "y")


def test_a_first_row_with_numbers_is_not_taken_for_a_header(named):
    text = "chr1\t0\t10\t0.5\nchr1\t10\t20\t1.5\n"
    assert_sequences(named("t.tsv", text, "column4"), [[0.5, 1.5]])
    for columns in (None, "0.5", "1.5", "depth"):
        with pytest.raises(ValueError, match="line 1: this may be a header or data"):
            named("t.tsv", text, columns)
    assert_sequences(named("t.csv", "2024-01-01,3,x\n2024-01-02,4,y\n", "column2"), [[3, 4]])
    assert_sequences(named("t.csv", "1,,\n2,3,4\n5,6,7\n", "column1"), [[1, 2, 5]])
    assert_sequences(named("t.csv", "land,2019\nPeru,3\nChad,4\n", "2019"), [[3, 4]])
    assert_sequences(named("t.csv", "Na,K\n1,2\n", all_columns=True), [[[1, 2]]])


def test_a_common_word_for_a_gap_does_not_make_numbers_labels(read):
    with pytest.raises(ValueError, match="'absent' is not a number"):
        read("t,x\n0,1.5\n" + "1,absent\n" * 9 + "2,2.5\n", "x")


def test_all_columns_or_all_but_some(read):
    assert_sequences(read(CLEAN, None, all_columns=True), EXPECTED)
    assert_sequences(read(CLEAN, None, exclude="Event"), [[-0.75, np.nan], [1234.25, 1.5]])
    data = read(pd.DataFrame({"a": [5, 6], "b": [7, 8]}).to_csv(), None, all_columns=True)
    assert_sequences(data, [[[5, 7], [6, 8]]])
    assert data.reading == hf.Reading("table", columns=("a", "b"))


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
@pytest.mark.parametrize("by_ticker", [False, True])
@pytest.mark.parametrize("tickers", [["SPY"], ["QQQ", "SPY"]])
def test_the_header_rows_that_yfinance_writes(tmp_path, ending, by_ticker, tickers):
    columns = pd.MultiIndex.from_product([["Close", "Volume"], tickers], names=["Price", "Ticker"])
    days = pd.date_range("2024-01-01", periods=3, name="Date")
    frame = pd.DataFrame(np.arange(3 * len(columns)).reshape(3, -1) + 0.5, days, columns)
    saved, path = frame.swaplevel(axis=1) if by_ticker else frame, tmp_path / f"t.{ending}"
    (saved.to_csv if ending == "csv" else saved.to_excel)(path)
    name = "Close" if len(tickers) == 1 else "SPY Close" if by_ticker else "Close SPY"
    assert_sequences(hf.read_table(path, name, order_by="Date"), [frame["Close", "SPY"].tolist()])


def test_a_workbook_reads_as_its_table(tmp_path):
    frame, path = pd.read_csv(io.StringIO(CLEAN), parse_dates=["day"]), tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        frame.to_excel(book, sheet_name="events", index=False, startrow=2, startcol=2)
        frame.assign(value=[1, "#DIV/0!", 3, 4]).to_excel(book, sheet_name="broken", startrow=2)
    settings = {"columns": ["value", "event"], "group": "user id", "order_by": "day"}
    for decimal in (None, ","):
        assert_sequences(hf.read_table(path, sheet="events", decimal=decimal, **settings), EXPECTED)
    with pytest.raises(ValueError, match="row 5, column 'value': '#DIV/0!'"):
        hf.read_table(path, sheet="broken", **settings)
    with pytest.raises(ValueError, match="several sheets: pass --sheet 'events' or --sheet 'broken'"):
        hf.read_table(path, **settings)


def test_the_columns_pick_the_sheet_and_a_number_typed_as_text_may_be_in_doubt(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"about": ["levels"]}).to_excel(book, sheet_name="notes")
        pd.DataFrame({"x": ["1.200", 14]}).to_excel(book, sheet_name="levels")
    with pytest.raises(ValueError, match=r"may be 1\.200 or 1200"):
        hf.read_table(path, "x")
    assert_sequences(hf.read_table(path, "x", decimal=","), [[1200, 14]])


def test_a_row_with_only_a_key_is_no_part_of_the_header(read):
    assert_sequences(read("id,x\nu1,up\nu1,\nu2,down\n", "x"), [["up", None, "down"]])


def test_json_lines_read_as_a_table(named):
    text = pd.read_csv(io.StringIO(CLEAN)).to_json(orient="records", lines=True)
    assert_sequences(named("t.jsonl", text, ["value", "event"], group="user id", order_by="day"), EXPECTED)
    nested = '{"a": {"b": 1}}\n\n{"c": 0}\n{"a": {"b": 1.234}}'
    assert_sequences(named("t.ndjson", nested, "a.b", decimal=",", missing="?"), [[1, np.nan, 1.234]])
    mixed = '{"a": NaN, "id": 1}\n{"a": "n/a", "id": 1}\n{"a": 1.5, "id": 12345678901234567890123}'
    data = named("t.jsonl", mixed, group="id")
    assert_sequences(data, [[np.nan, np.nan], [1.5]])
    assert data.names == ["1", "12345678901234567890123"]
    for line in ('{"a": }', "[1]", '{"a": "x"}'):
        with pytest.raises(ValueError, match=r"t\.jsonl, line 3"):
            named("t.jsonl", '{"a": 1}\n\n' + line)


def test_several_tables_give_their_own_sequences(tmp_path):
    paths = [tmp_path / name for name in ("a.csv", "b.jsonl", "c.csv")]
    paths[0].write_text("id,x,tag\nu,1,up\nv,2,down\n")
    paths[1].write_text('{"Tag": "flat", "X": 3, "id": "u"}')
    paths[2].write_text("id,x,tag\nw,4,\n")
    data = hf.read_table(paths, group="id", all_columns=True)
    assert_sequences(data, [[[1, "up"]], [[2, "down"]], [[3, "flat"]], [[4, None]]])
    assert (data.names[2], data.place(2)) == (f"{paths[1]}:u", f"{paths[1]}, line 1")
    written = writers.as_lists(results.by_step(data, {}))
    assert (written["x"], written["file"][2]) == (["1", "2", "3", "4"], str(paths[1]))
    paths[2].write_text("id,x,tag\nw,4,5\n")
    with pytest.raises(ValueError, match=r"'tag' holds numbers in .*c\.csv, but labels in"):
        hf.read_table(paths, group="id", all_columns=True)
    with pytest.raises(ValueError, match="named more than once"):
        hf.read_table([paths[0], paths[0]], "x")


@pytest.mark.parametrize("ending", ["csv", "tsv"])
def test_a_table_that_we_write_reads_back(tmp_path, ending):
    labels = ["+ve", "=1+1", "'=1+1", "''@x", "'tis", "-", "'-5", '"', "a,b", "a\tb", "a\nb"]
    writers.write_table(tmp_path / f"t.{ending}", [{"n": range(len(labels)), "+x": labels}])
    assert_sequences(hf.read_table(tmp_path / f"t.{ending}", "+x"), [labels])


@pytest.mark.parametrize(
    "settings", [{"columns": [1]}, {"columns": 1}, {"group": 1}, {"missing": [-9]}, {"lines": "no"}]
)
def test_a_setting_of_the_wrong_type_is_named(tmp_path, settings):
    model = {"initial": [1], "transition": [[1]], "emission": [[1]], "reading": settings}
    (tmp_path / "m.json").write_text(json.dumps(model))
    with pytest.raises(ValueError, match=f"{next(iter(settings))} is .*, but it must be"):
        hf.load(tmp_path / "m.json")
