from tasks.broker import troubles
from tasks.broker.troubles import Trouble


def test_a_brief_trouble_does_not_make_a_lasting_one_expire(site):
    broker = site.service.broker
    troubles.record(broker, "push", Trouble("push", None, "lasting"), 300)
    troubles.record(broker, "bridge", Trouble("bridge", None, "brief"), 0)
    assert [one.cause for one in troubles.current(broker)] == ["lasting"]
