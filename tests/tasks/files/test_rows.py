import json
import re
from codecs import BOM_UTF8

import pytest

from models.events.cells import FAULT
from tasks.db.errors import Problem
from tasks.files.layout import split_file

CLEAN = 'id,word,note\n1,猫,\n2,"a, b","two\nlines"\n3,c,"5"" wide"\n'
ROWS = [
    {"id": "1", "word": "猫"},
    {"id": "2", "word": "a, b", "note": "two\nlines"},
    {"id": "3", "word": "c", "note": '5" wide'},
]
SEMICOLONS = 'id;word;note\n1;猫;\n2;a, b;"two\nlines"\n3;c;5" wide\n'


def read(text, name="a.csv", **added):
    """By line, each row's fields or its fault. The result must not depend on where the chunks end."""
    data, results = text if isinstance(text, bytes) else text.encode(), []
    for size in (1, 7, 2**18) if len(data) < 1000 else (2**18,):
        chunks = (data[at : at + size] for at in range(0, len(data), size))
        messages = [one for piece in split_file(chunks, name, added) for one in piece]
        results.append({one.line: (one.attributes or {}).get(FAULT) or json.loads(one.data) for one in messages})
    assert results[0] == results[-1] == results[len(results) // 2]
    return results[0]


@pytest.mark.parametrize(
    "text",
    [
        BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "sep=;\n" + SEMICOLONS,
        "Words of March,,\n,,\n\n" + CLEAN + ",,\n  \n",
        'id,word,note,,\n1,猫,,,\n2,"a, b","two\nlines",\n3,c,5" wide\n',
        ' id , word , note\n1, 猫 , \n2, "a, b", "two\nlines"\n3,c,5" wide\n',
        ',id,word,note\n0,1,猫,NULL\n1,2,"a, b","two\nlines"\n2,3,c,5" wide\n',
        'id,word,note\n1,猫,\\N\n\ufeffnote,word,id\n"two\nlines","a, b",2\n5" wide,c,3\n',
    ],
)
def test_a_file_as_a_spreadsheet_or_a_database_saves_it_gives_the_same_rows(text):
    assert list(read(text).values()) == ROWS


def test_a_row_has_the_number_of_its_first_line_and_a_header_needs_no_file_name():
    assert read(CLEAN) == read(CLEAN, "-") == dict(zip((2, 3, 5), ROWS, strict=True))
    assert read('{"id": 1}\n', "a.csv") == {1: {"id": 1}}
    assert read("") == read("id,word\n") == {}


def test_added_fields_fill_only_what_a_row_lacks_however_its_column_is_spelled():
    assert read("User Id,n\nann,1\n,2\n", "-", user_id="bo", kind="x") == {
        2: {"User_Id": "ann", "n": "1", "kind": "x"},
        3: {"User_Id": "bo", "n": "2", "kind": "x"},
    }
    with pytest.raises(Problem, match="--set is for the rows of a CSV file"):
        read('{"id": 1}\n', "-", kind="x")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"2,b", "the header on line 1 has 4 cells, but the row has 2"),
        (b"2,a, b,,", "but the row has 5"),
        (b'2,a,b,c,"d\ne"', "but the row has 5"),
        (b"2,b,c,d", "column 4 has a value, but no name"),
        (b'2,"b,c', "a quote is not closed"),
        (b'2,"b"c,d', "a quote is not closed"),
        (b"2,caf\xe9,c", "not UTF-8"),
        (b"1.71168E+12,b,c", "id is a long number that a spreadsheet has rounded"),
        (b"2,#N/A,c", "word is a spreadsheet's error"),
        pytest.param(b"2,b," + b"c" * 3_000_000, "too large", id="huge"),
    ],
)
def test_a_bad_row_is_rejected_alone(row, cause):
    first, fault, *others = read(b"id,word,note,\n1,a,\n" + row + b'\n3,c,\n4,"d",\n').items()
    assert fault[0] == 3 and cause in fault[1]
    assert fault[1].endswith("load the file again") == (not re.search("UTF-8|spreadsheet", cause))  # Cells are gone.
    assert [fields["id"] for _, fields in (first, *others)] == ["1", "3", "4"]


@pytest.mark.parametrize("last", ['4,d,x"', "4,d,x", pytest.param(f"4,d,{'x' * 9999}\n" * 300, id="long")])
def test_an_open_quote_swallows_no_row_even_if_a_later_one_closes_it(last):
    found = read(f'id,word,note\n1,"a,x\n2,b,x\n\n3,c,x\n{last}')
    assert "a quote is not closed" in found.pop(2)
    assert [fields["id"] for fields in found.values()] == ["2", "3", *"4" * len(last.splitlines())]


def test_no_row_is_made_of_the_lines_in_a_cell_that_is_quoted_rightly():
    assert read('note,id,word\n"yes, no, or\nmaybe",1,a\n')[2]["note"] == "yes, no, or\nmaybe"
    assert read('id,word,note\n1,a,"see:\nyes, no, maybe"\n')[2]["note"] == "see:\nyes, no, maybe"
    for lines in ('1,"a,x\n2,b,x\n3,c",x', '1,a,"x\n2,forged,x\n3,c,x"'):  # Two stray quotes would look the same.
        found = read(f"id,word,note\n{lines}\n4,d,x\n")
        assert list(found) == [2, 5] and "it goes on to line 4" in found[2]
    assert "it goes on to line 3" in read('id, word, note\n1, "a, x\n2, b", x\n')[2]


def test_a_joined_file_with_other_columns_is_read_by_its_own_header():
    assert read("id,word,price\n1,a,5\nid,word,weight\n2,id,7\n")[4] == {"id": "2", "word": "id", "weight": "7"}


def test_a_long_cell_is_whole_and_a_backslash_is_doubtful_only_between_tabs():
    assert read(f'id,note\n1,"{"a" * 99}\n{"b" * 600_000}"\n')[2]["note"] == f"{'a' * 99}\n{'b' * 600_000}"
    assert read("id,note\n1,a\\nb\n")[2]["note"] == "a\\nb"
    assert "note has \\n, which is an escape in a dump" in read("id\tnote\n1\ta\\nb\n")[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"PK\x03\x04\x14\0\0\0\x08\0", "it is a workbook"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (b"id,caf\xe9\n", "line 1: the header is not UTF-8"),
        ("\nid,word,id\n", 'line 2: the header has "id" twice'),
        ("e1,2025-01-06 09:00:00+00,ann\n", "line 1 is not a header"),
        ("id word\n1 a\n", "it has no header"),
    ],
)
def test_a_file_without_a_usable_header_is_refused(text, cause):
    with pytest.raises(Problem, match=cause):
        read(text)
