from handles import Handle, HandleClaimed, handles

from models.testing import check_any_order, event, given


def claim(user, handle, at="2025-01-06T09:00:00Z"):
    return event(HandleClaimed, at, user_id=user, handle=handle)


def test_a_handle_that_is_taken_is_refused():
    projected = given(handles, [claim("ann", "Neko"), claim("bo", "NEKO")])
    [row] = projected.rows(Handle)
    projected.expect(Handle("ann", "neko", row.stamp), refused=["(handle)=(neko) already exists"])


def test_a_reserved_handle_is_refused():
    given(handles, [claim("ann", "Admin")]).expect(refused=["reserved"])


def test_a_handle_is_free_once_its_user_has_another():
    events = [claim("ann", "neko"), claim("ann", "tora", "2025-01-07T09:00:00Z"), claim("bo", "neko")]
    assert [row.handle for row in given(handles, events).rows(Handle)] == ["tora", "neko"]


def test_one_users_claims_can_arrive_in_any_order():
    check_any_order(handles, [claim("ann", "neko"), claim("ann", "tora"), claim("ann", "inu", "2025-01-05T09:00:00Z")])
