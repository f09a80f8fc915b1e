from redis.client import PubSub

from tasks.journal.append_signal import Tail


def test_a_subscription_is_closed_once_when_its_reader_fails_during_the_close(site, monkeypatch):
    """A stopping server closes it under a thread that is still reading, and that thread's error closes it again."""
    closed, close, tail = [], PubSub.close, Tail(site.service.broker)

    def interrupted_close(subscription):
        closed.append(subscription)
        if len(closed) == 1:
            tail.close()
        close(subscription)

    tail.wait(0)
    monkeypatch.setattr(PubSub, "close", interrupted_close)
    tail.close()
    assert len(closed) == 1
