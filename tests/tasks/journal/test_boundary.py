import re

import tasks.journal.schema
from tests.site import ROOT


def test_only_the_journal_package_names_the_journal_s_tables():
    tables = re.findall(r'Table\(\s*"(\w+)"', (ROOT / tasks.journal.schema.__file__).read_text())
    named = re.compile(rf"projection_engine\.({'|'.join(tables)})\b")
    sources = [path for folder in ("models", "tasks", "workers") for path in (ROOT / folder).rglob("*.py")]
    assert {"journal", "head"} <= set(tables)
    assert {path.parent for path in sources if named.search(path.read_text())} == {ROOT / "tasks/journal"}
