import csv
import gzip
import json
import sys

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry import InputError
from runners.earlyexit.data import table
from runners.earlyexit.data.messages import extract_messages
from tests.runners.earlyexit.samples import CANARY, make_messages, write_csv

TEXTS = ["Good, thanks", 'You "fool"; go', "Two\nlines", "Café | crème"]
EXPECTED = list(zip(TEXTS, [0, 1, 0, 1], strict=True))
VALID_CSV = 'text,label\n"Good, thanks",0\n"You ""fool""; go",1\n"Two\nlines",0\nCafé | crème,1\n'
SEMICOLON_CSV = 'text;label\nGood, thanks;0,0\n"You ""fool""; go";1,0\n"Two\nlines";0,0\nCafé | crème;1,0\n'
JSON_LINES = "\n\n".join(json.dumps({"text": text, "label": bool(label)}) for text, label in EXPECTED)


def read_messages(path, text_column=None, label_column=None, positive=None, **read_options):
    extracted = extract_messages(table.read_table(path, **read_options), text_column, label_column, positive)
    return [(message.text, message.label) for message in extracted.messages]


def write_content(tmp_path, content, name="messages.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def get_read_error(path, **options):
    with pytest.raises(InputError) as caught:
        read_messages(path, **options)
    assert CANARY not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "Moderation export,\n,\n" + VALID_CSV + ",\n\n",
        VALID_CSV.replace("text,label", " Text , LABEL ,,").replace(",0", ", 0 ,,"),
        VALID_CSV.replace("Café", "Cafe\u0301"),
        VALID_CSV.replace("Café", "text,label\nCafé"),
        SEMICOLON_CSV,
        "sep=;\n" + SEMICOLON_CSV,
        'text\tlabel\nGood, thanks\t0\n"You ""fool""; go"\t1\n"Two\nlines"\t0\nCafé | crème\t1\n',
        ',label,text\n0,0,"Good, thanks"\n1,1,"You ""fool""; go"\n2,0,"Two\nlines"\n3,1,Café | crème',
        JSON_LINES,
        json.dumps([{"text": text, "label": label} for text, label in EXPECTED], indent=2),
        "Export, May\n" + VALID_CSV,
        "# Source: a forum\n\n" + SEMICOLON_CSV,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read_messages(write_content(tmp_path, content)) == EXPECTED


@settings(max_examples=40)
@given(
    st.lists(st.text(' ab,;|"\t\n', min_size=1).map(lambda text: f"x{text}x"), min_size=4, unique=True),
    st.sampled_from(",;\t"),
)
def test_any_output_of_a_csv_writer_round_trips(tmp_path_factory, texts, separator):
    rows = [(text, i % 2) for i, text in enumerate(texts)]
    assert read_messages(write_csv(tmp_path_factory.mktemp("t") / "a.csv", rows, delimiter=separator)) == rows


def test_quotes_in_an_unquoted_tsv_merge_no_rows(tmp_path):
    path = write_content(tmp_path, 'text\tlabel\n"Open\t0\nmiddle\t1\nshut"\t0\nlast\t1\n', "a.tsv")
    assert read_messages(path) == [('"Open', 0), ("middle", 1), ('shut"', 0), ("last", 1)]


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("FALSE", "TRUE"),
        ("0E+00", "1E+00"),
        ("no", "Yes"),
        ("Not Toxic", "Toxic"),
        ("non-toxic", "TOXIC"),
        ("not_spam", "spam"),
    ],
)
def test_common_label_values_need_no_option(tmp_path, negative, positive):
    rows = [([negative, positive][label], text) for text, label in EXPECTED]
    assert read_messages(write_csv(tmp_path / "a.csv", rows, ("spam", "text"))) == EXPECTED


def test_other_labels_are_listed_until_the_positive_one_is_named(tmp_path):
    pairs = make_messages(10)
    path = write_csv(tmp_path / "a.csv", [(text, ["ham", "Spam"][label]) for text, label in pairs])
    assert '"ham" (5), "Spam" (5)' in get_read_error(path)
    assert '"ham" (5), "Spam" (5)' in get_read_error(path, positive="junk")
    assert read_messages(path, positive="spam") == pairs


def test_further_columns_are_listed_until_two_are_named(tmp_path):
    pairs = make_messages(6)
    path = write_csv(tmp_path / "a.csv", [(i, *pair) for i, pair in enumerate(pairs)], ("id", "Body", "bad"))
    assert '"id", "Body", "bad"' in get_read_error(path)
    assert 'no columns named "txt"' in get_read_error(path, text_column="txt", label_column="bad")
    assert read_messages(path, text_column="body", label_column="bad") == pairs


@pytest.mark.parametrize("count", [2, 6, 60])
def test_naming_the_messages_as_the_labels_shows_none_of_them(tmp_path, count):
    path = write_csv(tmp_path / "a.csv", [(f"{CANARY} {i}", i % 2) for i in range(count)])
    assert 'Column "text"' in get_read_error(path, label_column="text")


def test_a_mistyped_label_is_not_taken_for_the_negative_class(tmp_path):
    rows = [(text, ["ham", "spam"][label]) for text, label in make_messages(10)]
    rows[3] = ("hello", CANARY)
    assert "line 5 occurs nowhere else" in get_read_error(
        write_csv(tmp_path / "a.csv", rows), positive="spam"
    )


def test_rows_without_a_message_or_a_label_are_counted(tmp_path):
    extracted = extract_messages(
        table.read_table(write_content(tmp_path, VALID_CSV + "unlabelled,\n,1\n")), None, None, None
    )
    assert (len(extracted.messages), extracted.incomplete_count) == (4, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no data rows"),
        ("text,label\n", "no data rows"),
        (f"text\n{CANARY}\n", "one column"),
        (f"{CANARY},0\nb,1\nc,0\nd,1\n", "no header"),
        (VALID_CSV + f"{CANARY}, unquoted,1\n", "in 1 row of 5, starting on line 7,"),
        (VALID_CSV + f'"{CANARY},1\nnext,0\n', "starts on line 7"),
        (VALID_CSV + f'\n"{CANARY}" she said,1\nnext,0\n', "starts on line 8"),
        (f"text,label\n1,{CANARY},0\n2,b,1\n", "Every row of messages.csv from line 2 on"),
        ("text,label\n" + "a,1\n" * 2_000 + "," * 100_000, "a row of 100,001 cells"),
        ("id,label\n7,0\n8,1\n9,0\n10,1\n", "holds only numbers"),
        (gzip.compress(VALID_CSV.encode(), mtime=0), "If it is compressed"),
        (b"PAR1\x15\x04", "as Parquet"),
        (b"PK\x03\x04 cut short", "as a workbook"),
        (
            f'[{{"text": "{CANARY}", "label": 0}},\n{{"text"',
            "not valid JSON: Expecting ':' delimiter at line 2",
        ),
        (f'[{{"text": "a", "label": 0}}, "{CANARY}"]', "Item 2 of messages.csv is not a JSON object"),
        (f'{{"text": {{"0": "{CANARY}"}}, "label": {{"0": 1}}}}', 'orient="records"'),
        (VALID_CSV.encode("cp1252"), "not UTF-8"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        ("text,label\na,1\n".encode("utf-16-le"), "NUL bytes"),
        ('{"text": "a", "label": 0}\n{"text": "' + CANARY, "Line 2 of messages.csv is not a JSON object"),
        (f'{{"{CANARY}": 0}}\n{{"other": 1}}', "share no key"),
        ('{"text": "\\ud83d", "label": 0}', "surrogate"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    assert cause in get_read_error(write_content(tmp_path, content))


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    assert "Cannot read" in get_read_error(tmp_path / "absent.csv")
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    assert "over 200 MB" in get_read_error(tmp_path / "big.csv")


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def make_dataframe(rows):
    return pd.DataFrame(rows, columns=["text", "label"])


WRITERS = {
    "a.csv": write_csv,
    "quoted.tsv": lambda path, rows: write_csv(path, rows, delimiter="\t"),
    "plain.tsv": lambda path, rows: write_csv(
        path, rows, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None
    ),
    "text_under_another_name.xls": lambda path, rows: write_csv(path, rows, delimiter=";"),
    "a.json": lambda path, rows: make_dataframe(rows).to_json(path, orient="records"),
    "a.jsonl": lambda path, rows: make_dataframe(rows).to_json(path, orient="records", lines=True),
    "a.parquet": lambda path, rows: (
        make_dataframe(rows).iloc[[1, 0, *range(2, len(rows))]].sort_index().to_parquet(path)
    ),
    "a.xlsx": lambda path, rows: write_workbook(path, rows=[("Export",), (), ("text", "label"), *rows]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_format_changes_a_message(tmp_path, name):
    texts = ["NA", "null", "None", "nan", "007", "1.0", "1e5", "TRUE", "2024-01-02", '"', '"No" she said']
    texts += ["# one", "a\\", "'tis", "x" * 30_000]
    rows = [(text, i % 2) for i, text in enumerate(texts)]
    WRITERS[name](tmp_path / name, rows)
    assert read_messages(tmp_path / name) == rows


def test_a_cell_may_be_longer_than_the_csv_module_allows(tmp_path):
    limit = csv.field_size_limit()
    assert read_messages(write_content(tmp_path, f"{VALID_CSV}{'x' * (limit + 1)},1\n"))[-1] == (
        "x" * (limit + 1),
        1,
    )
    assert csv.field_size_limit() == limit


def test_parquet_may_have_nulls_categories_and_nested_columns(tmp_path):
    rows = make_dataframe([*EXPECTED, (None, 1), ("unlabelled", None)]).assign(tags=[["a"]] * 6)
    rows.astype({"text": "category"}).to_parquet(tmp_path / "a.parquet")
    assert read_messages(tmp_path / "a.parquet") == EXPECTED


def test_a_workbook_of_several_tables_needs_its_sheet_named(tmp_path):
    first, second = [("text", "label"), *EXPECTED], [("text", "label"), (7, True), (0.5, False)]
    assert (
        read_messages(write_workbook(tmp_path / "a.xlsx", notes=[("From a forum",)], May=first)) == EXPECTED
    )
    path = write_workbook(tmp_path / "b.xlsx", May=first, June=second)
    assert '"May", "June". Name one with --set data.sheet=' in get_read_error(path)
    assert '"May", "June"' in get_read_error(path, sheet="July")
    assert read_messages(path, sheet="June") == [("7", 1), ("0.5", 0)]


def test_a_workbook_names_the_extra_that_reads_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "pip install '.[text]'" in get_read_error(write_workbook(tmp_path / "a.xlsx", rows=EXPECTED))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding):
    path = write_content(tmp_path, VALID_CSV.encode(encoding))
    assert "--set data.encoding=" in get_read_error(path)
    assert "is not ascii text" in get_read_error(path, encoding="ascii")
    assert 'data.encoding is "ansi1"' in get_read_error(path, encoding="ansi1")
    assert read_messages(path, encoding=encoding) == EXPECTED


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("order", [1, -1])
def test_the_advice_for_a_file_without_a_header_works(tmp_path, separator, order):
    pairs = make_messages(10)
    path = write_csv(tmp_path / "a.txt", [pair[::order] for pair in pairs], None, delimiter=separator)
    assert "--set data.header=false" in get_read_error(path)
    assert read_messages(path, header=False) == pairs


def test_without_a_header_the_columns_are_numbered(tmp_path):
    pairs = make_messages(10)
    rows = [("gj04", label, "*" * label, text) for text, label in pairs]
    path = write_csv(tmp_path / "a.tsv", rows, None, delimiter="\t")
    assert "--set data.header=false" in get_read_error(path)
    assert '"1", "2", "3", "4"' in get_read_error(path, header=False)
    assert read_messages(path, "4", "2", header=False) == pairs


@pytest.mark.parametrize(("header", "padding"), [("v1,v2,,,\n", ",,,"), ("v1,v2\n", ""), ("", ",,,")])
def test_rows_with_extra_cells_are_counted_and_can_be_skipped(tmp_path, header, padding):
    pairs = make_messages(70)
    lines = [
        f"{label},{text}{padding if i % 10 != 5 else ',,more'}\n" for i, (text, label) in enumerate(pairs)
    ]
    path = write_content(tmp_path, header + "".join(lines))
    error = get_read_error(path, header=bool(header))
    assert f"in 7 rows of 70, starting on line {6 + bool(header)}," in error
    assert "--set data.skip_spilled=true" in error
    rows = table.read_table(path, header=bool(header), skip_spilled=True)
    extracted = extract_messages(rows, None, None, None)
    assert (rows.spilled_count, extracted.incomplete_count) == (7, 0)
    assert [(m.id, m.text) for m in extracted.messages] == [
        (f"row:{i}", pairs[i][0]) for i in range(70) if i % 10 != 5
    ]


@pytest.mark.parametrize(
    "header",
    [("text", "is_toxic", "id"), ("Comment Text", "TOXIC", "category"), ("text", "class", "comment")],
)
def test_common_column_names_are_detected_among_other_columns(tmp_path, header):
    pairs = make_messages(8)
    assert (
        read_messages(
            write_csv(tmp_path / "a.csv", [(*pair, i // 4) for i, pair in enumerate(pairs)], header)
        )
        == pairs
    )


@pytest.mark.parametrize("header", [("text", "toxic", "spam"), ("text", "score", "verified")])
def test_ambiguous_columns_are_rejected(tmp_path, header):
    path = write_csv(tmp_path / "a.csv", [(*pair, i // 4) for i, pair in enumerate(make_messages(8))], header)
    assert "Cannot tell which columns" in get_read_error(path)


def test_a_message_that_reads_like_a_header_is_kept(tmp_path):
    rows = [("hello", "ham"), ("text", "spam"), ("prize", "spam"), ("lunch", "ham")]
    path = write_csv(tmp_path / "a.csv", rows, ("v2", "v1"))
    assert read_messages(path, positive="spam") == [("hello", 0), ("text", 1), ("prize", 1), ("lunch", 0)]


@pytest.mark.parametrize(
    ("labels", "positive", "blocked"),
    [
        ([0, 1, 2], [0, 1], [1, 1, 0]),
        ([0, 1, 2], "0,1", [1, 1, 0]),
        ([0, 1, 2], "2,0", [1, 0, 1]),
        (["0,0", "1,0", "2,0"], "2,0", [0, 0, 1]),
        ([0, 1], "1,0", [0, 1]),
        (["Hate", "rude", "fine"], "[hate, rude]", [1, 1, 0]),
        (["Hate", "rude", "fine"], '["hate","rude"]', [1, 1, 0]),
        (["rude, mildly", "rude", "mildly"], "rude, mildly", [1, 0, 0]),
        (["rude, mildly", "rude", "mildly"], ["rude, mildly", "rude"], [1, 1, 0]),
    ],
)
def test_several_labels_can_be_blocked(tmp_path, labels, positive, blocked):
    path = write_csv(tmp_path / "a.csv", [(f"message {i}", label) for i, label in enumerate(labels * 2)])
    assert [label for _, label in read_messages(path, positive=positive)] == blocked * 2


@pytest.mark.parametrize(
    ("positive", "cause"), [("0,7", 'no value "7"'), ([0, 1, 2], "blocks all"), ([], "blocks none")]
)
def test_a_list_of_positive_labels_must_leave_two_classes(tmp_path, positive, cause):
    path = write_csv(tmp_path / "a.csv", [(f"message {i}", i % 3) for i in range(9)])
    assert cause in get_read_error(path, positive=positive)


@pytest.mark.parametrize("decimal_mark", [".", ","])
def test_fractional_labels_get_the_advice_to_binarize_them(tmp_path, decimal_mark):
    rows = "".join(f"{CANARY} {index};{index % 43 / 42}\n" for index in range(200))
    path = write_content(tmp_path, "comment;isHate\n" + rows.replace(".", decimal_mark))
    message = get_read_error(path, text_column="comment", label_column="isHate")
    assert '"isHate"' in message and "Binarize" in message and "=NAME" not in message
    assert "label_column=NAME" in get_read_error(path)


def test_a_named_column_with_too_many_classes_does_not_get_the_advice_to_name_it(tmp_path):
    path = write_content(
        tmp_path, "comment,user\n" + "".join(f"{CANARY} {index},{index}\n" for index in range(99))
    )
    message = get_read_error(path, text_column="comment", label_column="user")
    assert "99 different values" in message and "Binarize" not in message and "=NAME" not in message
