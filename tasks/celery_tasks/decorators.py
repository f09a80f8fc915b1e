"""The two kinds of task. A task's function takes the service first, and the task is named `projections.FUNCTION`."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import msgspec
from celery import shared_task

from tasks.audit import actors
from tasks.broker import results
from tasks.db.errors import Problem
from tasks.projection.background import reported


def wake_up(function: Callable[..., object], **options: Any) -> Any:
    """Declare a background task. It has no result or retry, since its work is in PostgreSQL, where beat finds it."""

    def run(task: Any, *arguments: Any, **named: Any) -> None:
        service, projector = task.app.service(), named.get("projector")
        # The name leaves out the sender, so that a sweep by the runner clears the failure of a sweep from beat.
        name = f"{task.name} {projector} {named.get('lane', named.get('destination'))}"
        with reported(service, name, function.__name__, projector):
            function(service, *arguments, **named)

    return _declare(function, run, ignore_result=True, **options)


def command(function: Callable[..., object], **options: Any) -> Any:
    """Declare a task that operators call. Its docstring goes into docs/reference/commands.md."""

    def run(task: Any, *arguments: Any, **named: Any) -> Any:
        try:
            signature(function).bind(None, *arguments, **named)
        except TypeError as error:
            raise Problem(f"{task.name}: {error}") from None
        results.note(task.app.service().broker, task.request.id)
        with actors.acting(actors.Actor(*task.request.get(actors.HEADER) or (str(task.request.origin), "task"))):
            return msgspec.to_builtins(function(task.app.service(), *arguments, **named))

    return _declare(function, run, throws=(Problem,), **options)


def _declare(function: Callable[..., object], run: Callable[..., Any], **options: Any) -> Any:
    run.__name__, run.__module__, run.__doc__ = function.__name__, function.__module__, function.__doc__
    options["function"] = staticmethod(function)  # The generated reference reads its signature.
    return shared_task(name=f"projections.{function.__name__}", bind=True, **options)(run)
