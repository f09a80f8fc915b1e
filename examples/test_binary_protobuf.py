from binary_protobuf import protobuf
from review_schema import ItemRecalled

from models.testing import read


def test_a_quality_of_zero_survives_although_protobuf_sends_no_byte_for_it():
    sent = ItemRecalled(event_id="e1", occurred_at={"seconds": 1736154000}, user_id="ann", item_id="i", progress_id="p")
    [event] = read(protobuf, sent.SerializeToString(), {"content-type": "application/protobuf"})
    assert (event.user_id, event.recall_quality, event.occurred_at.isoformat()) == (
        "ann",
        0,
        "2025-01-06T09:00:00+00:00",
    )
