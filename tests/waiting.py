"""Waiting for a condition. A wait that fails shows the condition, and the value of each of its parts."""

import ast
import inspect
import time
from pathlib import Path

PATIENCE_SECONDS = 90
_SHOWN_CHARACTERS = 1500


def until(condition, seconds=PATIENCE_SECONDS):
    """Wait for a condition, and return its value."""
    __tracebackhide__ = True
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise AssertionError(f"waited {seconds} s for {_explain(condition, value)}")
        time.sleep(min(0.003 + waited / 10, 0.15))  # Asking often would take the CPU from what is awaited.
    return value


def _explain(condition, value):
    if (body := _body_of_lambda(condition)) is None:
        return f"{getattr(condition, '__qualname__', condition)}, which last gave {value!r}"
    parameters = inspect.signature(condition).parameters
    names = condition.__globals__ | inspect.getclosurevars(condition).nonlocals
    names |= {name: parameter.default for name, parameter in parameters.items()}
    seen = (f"  {ast.unparse(part)} = {_evaluate(part, names)}" for part in _parts(body))
    return "\n".join([f"`{ast.unparse(body)}`, and a last look gave:", *seen])


def _body_of_lambda(function):
    if getattr(function, "__name__", "") != "<lambda>":
        return None
    code = function.__code__
    nodes = ast.walk(ast.parse(Path(code.co_filename).read_text()))
    return next(one.body for one in nodes if isinstance(one, ast.Lambda) and one.lineno == code.co_firstlineno)


def _parts(node):
    """The expressions whose values explain a result, which a mere True or False would not."""
    match node:
        case ast.BoolOp(values=inner):
            pass
        case ast.Compare(left=left, comparators=others):
            inner = [left, *others]
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = [operand]
        case ast.Call(func=ast.Name(id="len" | "any" | "all"), args=inner):
            pass
        case ast.GeneratorExp(elt=element, generators=loops):
            return [ast.ListComp(element, loops)]
        case ast.Constant():
            return []
        case _:
            return [node]
    return [part for one in inner for part in _parts(one)]


def _evaluate(node, names):
    try:
        value = eval(ast.unparse(node), names)
        text = repr(list(value) if isinstance(value, map) else value)
    except Exception as error:  # The condition itself may have stopped before this part.
        text = f"<raises {error!r}>"
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
