"""An event class's own `check` adds to the envelope's rules."""

import pytest

from models import Event, Id
from models.testing import event
from models.testing.in_memory import journaled, parser_for


class Liked(Event, frozen=True):
    user_id: Id

    def check(self, received_at):
        if self.user_id == "nobody":
            raise ValueError("nobody cannot like")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"at": "1969-01-01T00:00:00Z"}, "1970"), ({"timezone": "Mars"}, "Mars"), ({"user_id": "nobody"}, "cannot like")],
)
def test_a_check_that_does_not_call_super_keeps_the_envelopes_rules(fields, reason):
    with pytest.raises(ValueError, match=reason):
        journaled([event(Liked, **{"user_id": "ann"} | fields)], parser_for([Liked], None))
