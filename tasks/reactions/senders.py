"""Turning a declared sender into a function. That happens at the first message, in the worker that sends it."""

import os
from collections.abc import Callable, Mapping
from threading import Lock

from models.projection.reactions import Delivery, Notify
from models.projection.senders import Sender, Setting
from tasks.db.errors import Problem

# Given the notify and the sender's fields by name, with their settings read, it gives the function that sends.
Factory = Callable[..., Callable[[Delivery], object]]


class Senders:
    def __init__(self, factories: Mapping[type[Sender], Factory]) -> None:
        self._factories, self._lock = factories, Lock()
        self._made: dict[str, Callable[[Delivery], object]] = {}

    def send(self, notify: Notify, delivery: Delivery) -> None:
        if not isinstance(declared := notify.send, Sender):
            declared(delivery)
            return
        with self._lock:
            if notify.name not in self._made:
                fields = {name: _read(value) for name, value in vars(declared).items()}
                self._made[notify.name] = self._factories[type(declared)](notify, **fields)
        self._made[notify.name](delivery)


def _read(value: str | Setting | None) -> str | None:
    if not isinstance(value, Setting):
        return value
    if not (text := os.environ.get(value.name, "").strip()):
        raise Problem(f"{value.name} is not set in the worker's environment")
    return text
