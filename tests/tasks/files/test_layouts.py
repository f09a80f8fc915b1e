import io
import json
import tracemalloc
from itertools import chain, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.errors import Problem
from tasks.files import read_stream
from tasks.files.layout import split
from tasks.files.lines import MAX_KEPT_BYTES

A, B, C = b'{"id": "a"}', b'{"id": "b", "tags": ["x"]}', b'{"id": "c"}'


def cut(text, chunk):
    chunks = (text[start : start + chunk] for start in range(0, len(text), chunk))
    return [(message.line, message.data) for piece in split(chunks) for message in piece]


def read(text):
    """Each message's line and bytes, which must not depend on how the text arrives."""
    whole = [(message.line, message.data) for batch in read_stream(io.BytesIO(text), 2) for message in batch]
    assert cut(text, 1) == cut(text, 7) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(b"", [], id="nothing"),
        pytest.param(b"\xef\xbb\xbf \r\n\n", [], id="only blanks"),
        pytest.param(A, [(1, A)], id="one event"),
        pytest.param(A + b"\n" + B + b"\n", [(1, A), (2, B)], id="lines"),
        pytest.param(b"\xef\xbb\xbf\r\n" + A + b"\r\n \t\r\n" + B, [(2, A), (4, B)], id="BOM, CRLF, blanks, no end"),
        pytest.param(b"\xef\xbb\xbf%b\n\xef\xbb\xbf%b\n" % (A, B), [(1, A), (2, B)], id="two files with BOMs, joined"),
        pytest.param(b'[{"a":{"b":1,\n%b]' % A, [(1, b'{"a":{"b":1'), (2, A)], id="two lost braces"),
        pytest.param(b"[]", [], id="empty array"),
        pytest.param(b"[\n]\n", [], id="empty array on two lines"),
        pytest.param(b"[%b,%b]" % (A, B), [(1, A), (1, B)], id="array on one line"),
        pytest.param(b"\xef\xbb\xbf\n[\r\n %b,\r\n\r\n %b\r\n]" % (A, B), [(3, A), (5, B)], id="array from Windows"),
        pytest.param(b"[%b\n,%b\n]" % (A, B), [(1, A), (2, B)], id="commas first"),
        pytest.param(b"[%b,\n%b,\n]" % (A, B), [(1, A), (2, B)], id="trailing comma"),
        pytest.param(b"[%b]\n[%b]\n" % (A, B), [(1, A), (2, B)], id="two arrays"),
        pytest.param(b'[1, "a,]", %b, null]' % A, [(1, b"1"), (1, b'"a,]"'), (1, A), (1, b"null")], id="scalars"),
        pytest.param(b'{\n "id": "a"\n}\n', [(1, b'{\n "id": "a"\n}')], id="pretty event"),
        pytest.param(b'{"a": 1,\n "b": 2}\n{\n}', [(1, b'{"a": 1,\n "b": 2}'), (3, b"{\n}")], id="pretty events"),
    ],
)
def test_messages_keep_their_bytes_and_line(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "bad", [b"[1, 2]", b"[]", b"[INFO] export", b"{", b'{"id": "cut', b'{"id": 1,', b"\xff\xfe bad", b"\0\0\0\0", b"]"]
)
def test_a_bad_line_is_one_message_wherever_it_stands(bad):
    assert read(b"\n".join([bad, A, bad, B, bad])) == list(enumerate([bad, A, bad, B, bad], 1))


@pytest.mark.parametrize("separator", [b",", b", ", b",\n  "])
@pytest.mark.parametrize(
    "bad",
    [
        b'{"id": tru}',
        b'{"id": "\xff"}',
        b'{"id" "x"}',
        b'{"id": "x"',
        b'{"id": "x}',
        b'{"id: "x", "n": 1}',
        b'{"id": "5" tall", "n": "m"}',
        b'{"id": "say "hi" now"}',
        b'{"id": "two\nlines"}',
        b'{"id": "c:\\"}',
        b'{"tags": ["x"}',
        b'{"tags": ["x]}',
        b'{"tags": ["x',
        b'[1, {"id": "inner"}]',
        b"oops",
    ],
)
def test_a_bad_element_costs_only_itself(bad, separator):
    elements = [A, bad, B, C]
    assert [data for _, data in read(b"[" + separator.join(elements) + b"]")] == elements


texts = st.text('ab "\\{}[],:\n\u3042', max_size=6)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(values, max_size=5), st.sampled_from([None, 0, 2]), st.booleans())
def test_a_valid_array_gives_exactly_its_elements(elements, indent, escaped):
    text = json.dumps(elements, indent=indent, ensure_ascii=escaped).encode()
    found = read(text)
    assert [json.loads(data) for _, data in found] == elements
    assert all(data.split(b"\n")[0] in text.split(b"\n")[line - 1] for line, data in found)


def test_an_array_that_is_cut_short_gives_what_it_has_and_says_so():
    batches = read_stream(io.BytesIO(b"[%b, %b," % (A, B)), 10)
    assert [message.data for message in next(batches)] == [A, B]
    with pytest.raises(Problem, match=r"no closing \]"):
        next(batches)


@pytest.mark.parametrize(
    ("before", "filler", "after", "last_line"),
    [
        pytest.param(A + b'\n{"x": "', b"a", b'"}\n' + B, 3, id="line"),
        pytest.param(A + b"\n", b" ", C + b"\n" + B, 3, id="line that starts blank"),
        pytest.param(b'[%b, {"x": "' % A, b"{", b'"},\n%b]' % B, 2, id="string in an element"),
        pytest.param(b'[%b, {"x": ' % A, b"\n", b"1}, %b]" % B, 1 + 400 * 250_000, id="lines in an element"),
    ],
)
def test_a_huge_message_is_cut_short_in_bounded_memory(before, filler, after, last_line):
    tracemalloc.start()
    try:
        pieces = split(chain([before], repeat(filler * 250_000, 400), [after]))
        first, huge, last = chain.from_iterable(pieces)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (first.data, len(huge.data), last.data, last.line) == (A, MAX_KEPT_BYTES, B, last_line)
    assert peak < 4 * MAX_KEPT_BYTES
