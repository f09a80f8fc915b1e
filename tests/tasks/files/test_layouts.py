import io
import json
import tracemalloc
from collections import Counter
from itertools import chain, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.db.errors import Problem
from tasks.files import read_stream
from tasks.files.layout import split
from tasks.files.values import MAX_KEPT_BYTES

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
        pytest.param(A + B + C, [(1, A), (1, B), (1, C)], id="no separator"),
        pytest.param(b"%b %b\t%b\n" % (A, B, C), [(1, A), (1, B), (1, C)], id="blanks as separators"),
        pytest.param(b"%b\n%b%b\n%b" % (A, B, C, A), [(1, A), (2, B), (2, C), (3, A)], id="joined without a line end"),
        pytest.param(b"%b\n%b\xef\xbb\xbf%b" % (A, B, C), [(1, A), (2, B), (2, C)], id="joined at a BOM"),
        pytest.param(b'%b{\n"a": 1\n}%b' % (A, B), [(1, A), (1, b'{\n"a": 1\n}'), (3, B)], id="joined and pretty"),
        pytest.param(b'{"a": "}{"}\n{"a": "}{"}', [(1, b'{"a": "}{"}'), (2, b'{"a": "}{"}')], id="braces in text"),
        pytest.param(b"%b\n%b%b[\n%b" % (A, B, C, A), [(1, A), (2, B), (2, C), (2, b"["), (3, A)], id="joined and cut"),
        pytest.param(b"%b\r\r%b\rbad\r%b\r" % (A, B, C), [(1, A), (3, B), (4, b"bad"), (5, C)], id="CR"),
        pytest.param(b"%b\r%b\r\n%b\n%b" % (A, B, C, A), [(1, A), (2, B), (3, C), (4, A)], id="CR, then others"),
        pytest.param(b"%b\n%b\r%b\r" % (A, B, C), [(1, A), (2, B), (2, C)], id="LF, then CR"),
        pytest.param(b"[\r%b,\r%b\r]" % (A, B), [(2, A), (3, B)], id="array with CR"),
        pytest.param(b'%b\n{"a":\r1}\n' % A, [(1, A), (2, b'{"a":\r1}')], id="CR as a blank in a line"),
    ],
)
def test_messages_keep_their_bytes_and_line(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "bad", [b"[1, 2]", b"[]", b"[INFO] export", b"{", b'{"id": "cut', b'{"id": 1,', b"\xff\xfe bad", b"\0\0\0\0", b"]"]
)
def test_a_bad_line_is_one_message_wherever_it_stands(bad):
    assert read(b"\n".join([bad, A, bad, B, bad])) == list(enumerate([bad, A, bad, B, bad], 1))


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("bad", [b"[", b"[[", b"[1, 2,", b"[INFO] wrote {", b'[{"id": "cut', b'[{"id":', b'[{"a": [1,'])
def test_a_first_line_that_only_seems_to_open_an_array_is_one_message(bad, end):
    for lines in ([bad, A], [bad, A, B, b""], [bad, A, bad, B]):
        assert read(end.join(lines)) == list(enumerate(filter(None, lines), 1))


@pytest.mark.parametrize("lines", [[A], [A, B, C], [A, b"[INFO] next:", B, b'{"a": [', C]], ids=len)
@pytest.mark.parametrize("chunk", [1, 1000])
def test_a_first_line_that_is_cut_anywhere_costs_no_later_line_and_is_reported(lines, chunk):
    first = b'[{"n": 1}, {"a": {"b": [{"c": "d"}, [2]]}, "e": "f"}]'
    for length in range(1, len(first)):
        text, found, reported = b"\n".join([first[:length], *lines]), [], False
        try:
            for piece in split(text[at : at + chunk] for at in range(0, len(text), chunk)):
                found += [(message.line, message.data) for message in piece]
        except Problem:
            reported = True
        assert [one for one in found if b'"id"' in one[1]] == [one for one in enumerate(lines, 2) if b'"id"' in one[1]]
        assert reported or found[0] == (1, first[:length])


def test_an_array_that_lacks_commas_is_still_an_array():
    assert read(b"[%b\n%b\n%b]" % (A, B, C)) == [(1, A), (2, B), (3, C)]
    assert read(b"[\n  %b\n  %b\n]" % (A, B)) == [(2, A), (3, B)]


@pytest.mark.parametrize("before", [b"", C + b"\n"], ids=["first line", "later line"])
@pytest.mark.parametrize("bad", [b'{"id": tru}', b'{"id": "x"', b'{"id": "x}', b'{"id": "\xff"}'])
def test_a_bad_object_among_joined_ones_costs_only_itself(before, bad):
    for objects in ([bad, A, B], [A, bad, B, C], [A, B, bad]):
        assert [data for _, data in read(before + b"".join(objects))][bool(before) :] == objects


@pytest.mark.parametrize("before", [b"", b'{"id": tru}', C + b"\n"], ids=["alone", "after a bad one", "after a line"])
def test_joined_objects_of_any_length_are_streamed(before):
    one = b'{"id": "%b"}' % (b"x" * 25_000)
    tracemalloc.start()
    try:
        pieces = split(chain([before], repeat(one * 10, 200), [b"\n" + A]))
        found = Counter(message.data for piece in pieces for message in piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (found[one], found[A], found.total()) == (2000, 1, 2001 + bool(before))
    assert peak < 2 * MAX_KEPT_BYTES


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


@pytest.mark.parametrize("bad", [b'{"id": tru}', b'{"id": "x"', b'{"a": tru, "b": {"c": [{"d": 1}]}}', b"oops"])
def test_a_bad_last_element_leaves_its_array_closed(bad):
    assert read(b"[%b, %b]\n" % (A, bad)) == [(1, A), (1, bad)]
    assert read(b"[%b, %b]\n[%b]" % (A, bad, B)) == [(1, A), (1, bad), (2, B)]


@pytest.mark.parametrize("odd", [b"[" * 100_000 + b"]" * 100_000, b"1" * 5000, b"-1.5e+10"], ids=len)
def test_deep_nesting_and_long_numbers_are_one_message_each(odd):
    assert [data for _, data in cut(b"[%b, %b, %b]" % (A, odd, B), 1 + len(odd) // 3)] == [A, odd, B]


def test_a_bad_element_with_a_list_of_objects_costs_no_other_element():
    found = [data for _, data in read(b'[%b, {"a": tru, "b": [{"c": 1}, {"c": 2}]}, %b, %b]' % (A, B, C))]
    assert [data for data in found if b'"id"' in data] == [A, B, C]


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
@pytest.mark.slow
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


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_the_objects_in_a_huge_elements_fields_are_not_taken_for_elements(monkeypatch, chunk):
    monkeypatch.setattr("tasks.files.values.MAX_KEPT_BYTES", 1000)
    huge = b"{%b}" % b", ".join(b'"%d": {"n": 1}' % number for number in range(300))
    assert cut(b"[%b, %b,\n%b, %b]" % (A, huge, B, huge), chunk) == [(1, A), (1, huge[:1000]), (2, B), (2, huge[:1000])]
