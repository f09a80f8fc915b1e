"""docs/reference/events.md agrees with the event classes and with the append."""

import json
import re

import msgspec

import models
from tests.site import ROOT

LEARNING_EVENTS = [kind for kind in models.Event.__subclasses__() if kind.__module__ == "models.learning.events"]


def test_the_events_page_has_every_field_and_true_reasons(site):
    page = (ROOT / "docs/reference/events.md").read_text()
    for kind in (models.Event, *LEARNING_EVENTS):
        [row] = re.findall(rf"^\| `{kind.__name__}` \| \*\*.*", page, re.MULTILINE) or [page]
        for field in msgspec.structs.fields(kind):
            if kind is models.Event or field.name not in models.Event.__struct_fields__:
                assert (f"**`{field.name}`**" if field.required else f" `{field.name}`") in row
    sample = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    changes, reasons = zip(*re.findall(r'^\| `(".*)` \| (.*) \|$', page, re.MULTILINE), strict=True)
    receipt = site.append([sample, *(sample | json.loads(f"{{{change}}}") for change in changes)])
    assert (receipt.accepted, tuple(rejection.reason for rejection in receipt.rejections)) == (1, reasons)
