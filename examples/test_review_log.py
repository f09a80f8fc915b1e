import pytest
from review_log import review_log

from models.testing import read

CSV = {"projections_csv": ","}
ROW = {"card_id": "17", "review_rating": "3", "review_time": "2025-01-06T09:00:00.25Z", "user_id": "ann"}


def test_a_row_is_a_recall_whose_id_does_not_depend_on_how_its_time_is_written():
    [event] = read(review_log, ROW | {"review_duration": "1800"}, CSV)
    assert (event.user_id, event.item_id, event.recall_quality, event.response_time_ms) == ("ann", "17", 4, 1800)
    [again] = read(review_log, ROW | {"review_time": "2025-01-06 18:00:00.250+09"}, CSV)
    assert again.event_id == event.event_id == "17-1736154000.250"


def test_a_row_needs_a_learner_and_a_known_rating():
    with pytest.raises(ValueError, match="--set user_id="):
        read(review_log, ROW | {"user_id": None}, CSV)
    with pytest.raises(ValueError, match="must be 1, 2, 3 or 4"):
        read(review_log, ROW | {"review_rating": "0"}, CSV)
