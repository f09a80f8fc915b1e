"""The two kinds of task. A task's function takes the service first; its name is `projections.` and the function's."""

import logging
from collections.abc import Callable
from inspect import signature
from time import monotonic
from typing import Any

import msgspec
from celery import shared_task

from tasks.errors import Problem

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 30
_last_said: dict[str, float] = {}


def wake_up(function: Callable[..., object], **options: Any) -> Any:
    """Its work is recorded in PostgreSQL and beat finds it again, so it has no result and needs no Celery retry."""

    def run(task: Any, *arguments: Any, **named: Any) -> None:
        try:
            function(task.app.service(), *arguments, **named)
        except Problem as problem:
            _say_now_and_then(f"{task.name} will be tried again: {problem}")

    return _declare(function, run, ignore_result=True, **options)


def command(function: Callable[..., object], **options: Any) -> Any:
    """An operator's request. Its result says what was done."""

    def run(task: Any, *arguments: Any, **named: Any) -> Any:
        try:
            signature(function).bind(None, *arguments, **named)
        except TypeError as error:
            raise Problem(f"{task.name}: {error}") from None
        return msgspec.to_builtins(function(task.app.service(), *arguments, **named))

    return _declare(function, run, throws=(Problem,), **options)


def _declare(function: Callable[..., object], run: Callable[..., Any], **options: Any) -> Any:
    run.__name__, run.__module__, run.__doc__ = function.__name__, function.__module__, function.__doc__
    return shared_task(name=f"projections.{function.__name__}", bind=True, **options)(run)


def _say_now_and_then(text: str) -> None:
    now = monotonic()
    for old in [said for said, at in _last_said.items() if now - at > _REPEAT_SECONDS]:
        del _last_said[old]
    if _last_said.setdefault(text, now) == now:
        log.warning("%s", text)
