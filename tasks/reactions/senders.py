"""Turning a declared sender into a function. The worker that sends does this at its first message."""

import os
from collections.abc import Callable
from ssl import SSLCertVerificationError
from threading import Lock
from typing import Any

from models.projection.reactions import Delivery, Notify
from models.projection.senders import Sender, Setting
from tasks.db.errors import Problem

# Builds the sending function from the notify and the sender's fields, in which each `Setting` is already resolved.
Factory = Callable[..., Callable[[Delivery], object]]


class Senders:
    def __init__(self, factory: Factory) -> None:
        self._factory, self._lock = factory, Lock()
        self._made: dict[str, Callable[[Delivery], object]] = {}

    def send(self, notify: Notify, delivery: Delivery) -> None:
        if not isinstance(declared := notify.send, Sender):
            declared(delivery)
            return
        with self._lock:
            if notify.name not in self._made:
                fields = {name: _read(value) for name, value in vars(declared).items()}
                self._made[notify.name] = self._factory(notify, **fields)
        self._made[notify.name](delivery)


def _read(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _read(one) for name, one in value.items()}
    if not isinstance(value, Setting):
        return value
    if not (text := os.environ.get(value.name, "").strip()):
        raise Problem(f"{value.name} is not set in the worker's environment")
    return text


def cause_of(error: BaseException) -> str:
    """Why a client library failed, without its text, which may quote an address."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, SSLCertVerificationError):
            return f"its certificate is not accepted: {inner.verify_message.partition(',')[0]}"
        if isinstance(inner, OSError) and inner.strerror:
            return inner.strerror
        inner = inner.__cause__ or inner.__context__
    return type(error.__cause__ or error).__name__
