import gzip
import os
import sys

import pytest

from tasks.db.errors import Problem
from tasks.files import read_batches

LINES = [b'{"event_id": "evt_%d"}' % number for number in range(5000)]
TEXT = b"\n".join(LINES) + b"\n"


def read_into(found, path):
    for batch in read_batches(path, 10_000):
        found += [message.data for message in batch]
    return found


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of standard input."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.jsonl.gz", gzip.compress(TEXT)),
        ("joined.jsonl.gz", gzip.compress(TEXT[:1000]) + gzip.compress(TEXT[1000:])),
        ("array.json.gz", gzip.compress(b"[%b]" % b",".join(LINES))),
        ("lines.json", TEXT),
        ("array.jsonl", b"[%b]" % b",\n".join(LINES)),
        ("unpacked-by-a-browser.jsonl.gz", TEXT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_content_decides_how_a_file_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_into([], tmp_path / name) == LINES


@pytest.mark.parametrize(("name", "expected"), [("a.jsonl", [b"[1, 2]"]), ("a.json", [b"1", b"2"])])
def test_the_name_decides_what_a_lone_list_is(tmp_path, name, expected):
    (tmp_path / name).write_bytes(b"[1, 2]\n")
    assert read_into([], tmp_path / name) == expected


def test_batches_are_bounded_by_count_and_progress_reaches_the_end(tmp_path):
    (tmp_path / "a").write_bytes(TEXT)
    progress = []
    batches = read_batches(tmp_path / "a", 2000, lambda *read_and_size: progress.append(read_and_size))
    assert [len(batch) for batch in batches] == [2000, 2000, 1000]
    assert progress[-1] == (len(TEXT), len(TEXT))


def test_batches_are_bounded_by_bytes(tmp_path):
    (tmp_path / "a").write_bytes((b"x" * 900_000 + b"\n") * 20)
    assert [len(batch) for batch in read_batches(tmp_path / "a", 1000)] == [8, 8, 4]


def test_a_truncated_gzip_gives_its_whole_lines_and_then_the_cause(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT)[:-2000])
    found = []
    with pytest.raises(Problem, match=r"a\.gz: the gzip data is cut short"):
        read_into(found, tmp_path / "a.gz")
    assert len(found) > 3000
    assert found == LINES[: len(found)]


def test_a_damaged_gzip_is_named(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT)[:10] + b"\xff" * 100)
    with pytest.raises(Problem, match="the gzip data is damaged"):
        read_into([], tmp_path / "a.gz")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "a").write_text(TEXT.decode(), encoding=encoding)
    with pytest.raises(Problem, match=r"UTF-16.*save it as UTF-8"):
        read_into([], tmp_path / "a")


@pytest.mark.parametrize(("name", "cause"), [("missing", "missing: No such file"), ("", "Is a directory")])
def test_what_is_no_file_is_named(tmp_path, name, cause):
    with pytest.raises(Problem, match=cause):
        read_into([], tmp_path / name)


@pytest.mark.parametrize("content", [b"[1, {}]", gzip.compress(b"1\n{}")], ids=["array", "gzip"])
def test_standard_input_takes_what_a_file_takes(pipe, content):
    pipe.write(content)
    pipe.close()
    assert read_into([], "-") == [b"1", b"{}"]


@pytest.mark.timeout(10)
@pytest.mark.parametrize(("opening", "form"), [(b"", b"%b\n"), (b"[", b"%b,")], ids=["lines", "array"])
def test_a_slow_pipes_partial_batch_does_not_wait(pipe, opening, form):
    batches = read_batches("-", 1000)
    pipe.write(opening)
    for line in LINES[:3]:
        pipe.write(form % line)
        assert [message.data for message in next(batches)] == [line]


@pytest.mark.timeout(10)
def test_a_slow_pipes_joined_objects_do_not_wait_for_a_line_end(pipe):
    batches = read_batches("-", 1000)
    for lines in (LINES[:2], LINES[2:3]):
        pipe.write(b"".join(lines))
        assert [message.data for message in next(batches)] == lines
