"""What can be wrong with a message or a declaration."""


class Invalid(ValueError):
    """A message is not a valid event. The text names the field and the cause."""


class BadDeclaration(TypeError):
    """A projector, row or event type cannot work as written. The text says what to change."""


def storable(text: str) -> str:
    """An error can quote a value with NUL or a lone surrogate in it, which PostgreSQL would refuse."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
