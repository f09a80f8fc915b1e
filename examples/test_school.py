from school import Enrolment, StudentEnrolled, school

from models.testing import check_any_order, event, given

EVENTS = [
    event(StudentEnrolled, "2025-09-01T08:00:00Z", user_id="ann", class_id="c2", school_id="s2"),
    event(StudentEnrolled, "2024-09-01T08:00:00Z", user_id="ann", class_id="c1", school_id="s1"),
    event(StudentEnrolled, "2024-09-01T08:00:00Z", user_id="bo", class_id="c1", school_id="s1"),
]


def test_the_latest_enrolment_counts():
    given(school, EVENTS).expect(Enrolment("ann", "c2", "s2"), Enrolment("bo", "c1", "s1"))


def test_the_order_of_arrival_changes_nothing():
    check_any_order(school, EVENTS)
