"""Split CSV into messages: for each row, a JSON object of its cells under the header's names."""

import csv
import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from models.events.cells import FAULT, ROW
from models.events.documents import TOO_LARGE
from models.events.message import Message
from models.events.names import folded
from models.events.values import shown
from tasks.db.errors import Problem
from tasks.files.lines import LONGEST_LINE
from tasks.files.values import MAX_KEPT_BYTES

_SEPARATORS = ",;\t|"
_ABSENT = frozenset(("", "NULL", r"\N"))
_WORKBOOKS = ("PK\x03\x04", "\udcd0\udccf\x11")  # How .xlsx and .ods, and .xls, start.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_A_NAME = re.compile(r"[+-]?[0-9][0-9.,:/ TZ+-]*")
_SHORTENED = r"-?[0-9](?:[.,][0-9]+)?E\+0?(?:1[1-9]|[2-9][0-9])"  # Spreadsheets round from 12 digits on.
_SPOILED = re.compile(rf"({_SHORTENED})|#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|#{{4,}})")
_ESCAPE = re.compile(r"\\[\\nrt]")
_BAD_QUOTE = 'a quote is not closed where its cell ends; put the whole cell in quotes, and write a quote in it as ""'
_NOT_KEPT = "Its cells are not kept, so correct it and load the file again"
_SAVE = "save it as CSV in UTF-8"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def split_rows(chunks: Iterable[bytes], added: Mapping[str, str]) -> Iterator[list[Message]]:
    """For each chunk, the rows that it completes. Each gets the `added` fields that it has no value for."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_KEPT_BYTES))
    table, lines, first = _CsvFile(added), list[str](), 1
    for more in chain(_lines(chunks), [None]):
        lines += more or ()
        found, at = [], 0
        while at < len(lines):
            cells, end = table.record(lines, at)
            if end > len(lines) and more is not None and sum(map(len, lines[at:])) < LONGEST_LINE:
                break  # The quote may be closed in the next chunk.
            if message := table.message(lines[at], cells, first + at, first + end - 1):
                found.append(message)
            at = at + 1 if cells is None else end  # The lines after a bad quote are rows of their own.
        lines, first = lines[at:], first + at
        yield found
    if first > 1 and not table.names:
        raise Problem("it has no header; its first row must name two or more columns, with commas between them")


def _lines(chunks: Iterable[bytes]) -> Iterator[list[str]]:
    """The lines that each chunk completes. Invalid UTF-8 is passed through, so that only its own row is rejected."""
    rest = b""
    for chunk in chain(chunks, [b""]):
        lines = (rest + chunk).splitlines(keepends=True)
        rest = lines.pop() if chunk and not chunk.endswith(b"\n") else b""
        if len(rest) > LONGEST_LINE:  # Its last byte may be the CR that ends it.
            rest = rest[:LONGEST_LINE] + rest[-1:]
        yield [line.removeprefix(BOM_UTF8).rstrip(b"\r\n").decode(errors="surrogateescape") + "\n" for line in lines]


class _CsvFile:
    """The current header and separator of a CSV file, and the conversion of its rows to messages."""

    def __init__(self, added: Mapping[str, str]) -> None:
        self.names, self._header = list[str](), set[str]()  # `_header` has the names as written.
        self._added, self._separator = added, ","

    def record(self, lines: list[str], at: int) -> tuple[list[str] | None, int]:
        """Return the cells of the row at `lines[at]`, or None for bad quotes, and the index of the next line."""
        if not self.names:
            self._separator = max(_SEPARATORS, key=lines[at].count)
        if '"' not in lines[at]:
            return lines[at][:-1].split(self._separator), at + 1
        source = map(lines.__getitem__, range(at, len(lines) + 1))
        reader = csv.reader(source, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except IndexError:
            return None, len(lines) + 1
        except csv.Error:
            return None, at + 1
        counts = (line.count(self._separator) + 1 for line in lines[at + 1 : at + reader.line_num])
        if self.names and not self._fits(len(cells)) and any(not any(self.names[count:]) for count in counts):
            return None, at + 1  # Two stray quotes have made one cell of whole rows.
        return cells, at + reader.line_num

    def _may_be_rows(self, cells: list[str]) -> bool:
        """Whether a multi-line cell looks like rows between stray quotes. A comma and a space suggest prose."""
        own = (cell if self._is_spaced else cell.replace(self._separator + " ", "") for cell in cells)
        first, *_, last = self._separator.join(cell if "\n" in cell else "" for cell in own).split("\n")
        return all(self._fits(line.count(self._separator) + 1) for line in (first, last))

    def _fits(self, count: int) -> bool:
        """Whether a row can have this many cells. Even an empty extra cell may mean that the others shifted."""
        return count <= len(self.names) and not any(self.names[count:])

    def message(self, text: str, written: list[str] | None, line: int, last_line: int) -> Message | None:
        """A row's message. None for a header, an empty row or a row above the header. `text` is its first line."""
        cells = written and [cell.strip() for cell in written]
        # Files may be joined, and need not have quite the same columns.
        if not self.names or 2 * len(self._header.intersection(cells or ())) > len(self._header):
            self._look_for_header(text, cells, line)
            return None
        if cells is None or _is_cut(text):
            return self._unsplit(line, TOO_LARGE if _is_cut(text) else _BAD_QUOTE)
        if not any(cells):
            return None
        if not self._fits(len(cells)):
            counts = f"the header on line {self._line} has {len(self.names)} cells, but the row has {len(cells)}"
            return self._unsplit(line, f"{counts}; quote any cell with a separator, and put nothing above the header")
        if last_line > line and self._may_be_rows(written or []):
            advice = "remove the quotes if they are stray, or else use another separator"
            return self._unsplit(
                line, f"it goes on to line {last_line}, in a quoted cell that looks like rows; {advice}"
            )
        # pandas and R number the rows in a first column that has no name.
        if unnamed := [at for at in self._unnamed if 0 < at < len(cells) and cells[at]]:
            cause = f"column {unnamed[0] + 1} has a value, but no name in the header on line {self._line}"
            return self._unsplit(line, f"{cause}; name it, and put nothing above the header")
        row = {name: cell for name, cell in zip(self.names, cells, strict=False) if name and cell not in _ABSENT}
        data = _encode(self._filling | row)
        fault = self._fault(row, data)
        attributes = self._attributes | {FAULT: fault} if fault else self._attributes
        return Message(data.encode(errors="surrogateescape"), attributes, None, line)

    def _unsplit(self, line: int, fault: str) -> Message:
        """A message to reject. It omits the row's cells, because an erasure could not tell whose they are."""
        return Message(b'{"line":%d}' % line, self._attributes | {FAULT: f"{fault}. {_NOT_KEPT}"}, None, line)

    def _fault(self, row: dict[str, str], data: str) -> str | None:
        """Why the row's values are damaged, if they are. This check applies even to rows that a reader handles."""
        if not data.isascii() and _NOT_TEXT.search(data):
            return f"the row is not UTF-8 text; {_SAVE}"
        for name, cell in row.items() if "E+" in data or "#" in data or "\\" in data else ():
            if spoiled := _SPOILED.fullmatch(cell):
                if spoiled[1]:
                    return f"{name[:60]} is a long number that a spreadsheet has rounded; export that column as text"
                return f"{name[:60]} is a spreadsheet's error, {cell[:10]}; correct the cell"
            if self._separator == "\t" and (escape := _ESCAPE.search(cell)):
                advice = "export the file with commas between cells"
                return f"{name[:60]} has {escape[0]}, which is an escape in a dump but not in a spreadsheet; {advice}"
        return None

    def _look_for_header(self, text: str, cells: list[str] | None, line: int) -> None:
        """Take this row as the header, unless it has only one cell, like a title or Excel's `sep=`."""
        if text.startswith(_WORKBOOKS):
            raise Problem(f"it is a workbook or a zip archive; {_SAVE}")
        names = ["_".join(cell.split()) for cell in cells or ()]
        if cells is None or _is_cut(text):
            raise Problem(f"line {line}: {TOO_LARGE if _is_cut(text) else _BAD_QUOTE}")
        if sum(map(bool, names)) < 2:
            return
        if _NOT_TEXT.search("".join(names)):
            raise Problem(f"line {line}: the header is not UTF-8 text; {_SAVE}")
        if column := next((at for at, cell in enumerate(cells, 1) if _NOT_A_NAME.fullmatch(cell)), None):
            advice = "start the file with a row that names the columns"
            raise Problem(f"line {line} is not a header, since column {column} has a number or a time; {advice}")
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise Problem(f"line {line}: the header has {shown(twice[0])} twice; rename or remove one")
        self.names, self._header, self._line, self._attributes = names, {*cells} - {""}, line, {ROW: self._separator}
        self._is_spaced = self._separator + " " in text
        self._unnamed = [at for at, name in enumerate(names) if not name]
        spelled = {folded(name): name for name in names}
        self._filling = {spelled.get(folded(name), name): value for name, value in self._added.items()}


def _is_cut(line: str) -> bool:
    return len(line) > LONGEST_LINE // 4 and len(line.encode(errors="surrogateescape")) > LONGEST_LINE - len(BOM_UTF8)
