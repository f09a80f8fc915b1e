from undo import undo

from models.testing import event, read


def test_an_undo_voids_the_review_that_it_names():
    [void] = read(undo, event("ReviewUndone", user_id="ann", undone_event_id="review-1"))
    assert (void.user_id, void.voided_event_id) == ("ann", "review-1")
