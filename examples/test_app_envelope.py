from app_envelope import uploads

from models.testing import read

ANSWERS = [
    {"seq": 1, "ts": 1736154000000, "card": "cat", "grade": 4},
    {"seq": 2, "ts": 1736154005000, "card": "dog", "grade": 2},
]


def test_an_upload_is_one_event_for_each_answer():
    upload = {"upload_version": 1, "device": "d7", "user_id": "ann", "tz": "Tokyo Standard Time", "answers": ANSWERS}
    events = read(uploads, upload)
    assert [(one.event_id, one.item_id, one.timezone) for one in events] == [
        ("d7-1", "cat", "Asia/Tokyo"),
        ("d7-2", "dog", "Asia/Tokyo"),
    ]
