"""The examples that run in the append: three readers and a strict rule."""

import json

from checking import expect
from sample_events import event
from versions import query

PROTOBUF = """
from review_schema import ItemRecalled

fields = {"user_id": "una", "item_id": "ant", "progress_id": "p", "recall_quality": 3}
print(ItemRecalled(event_id="binary", occurred_at={"seconds": 1740042000}, **fields).SerializeToString().hex())
"""


def story(old, new, doubles):
    old.store(_upload(1, grade=5) + _upload(2, grade=1))
    old.store(event("com.acme.stock.received", "received", sku="A-1", quantity=3))

    yield ("stock",)

    expect("an upload, sent again", new.send(_upload(1, grade=5)), {"duplicate": 1})
    binary = bytes.fromhex(new.run("-", PROTOBUF, program="python"))
    new.http.post("events", content=binary, headers={"Content-Type": "application/protobuf"})
    new.store(_upload(3, grade=4) + event("ReviewUndone", "undo", "una", undone_event_id="phone-2"))
    points = query("SELECT points FROM weekly_points WHERE user_id = 'una'")
    expect("the points from uploads and protobuf, less an undone review", points, [(5 + 3 + 4,)])
    reserved = "".join(event("com.acme.stock.reserved", f"reserved-{n}", sku="A-1", quantity=2) for n in (1, 2))
    expect("two reservations, with stock for one", new.send(reserved), {"accepted": 1, "rejected": 1})


def _upload(number, grade):
    answer = {"seq": number, "ts": "2025-02-20T09:00:00Z", "card": "ant", "grade": grade}
    upload = {"upload_version": 1, "device": "phone", "tz": "UTC", "user_id": "una", "answers": [answer]}
    return json.dumps(upload) + "\n"
