"""The errors for an invalid message and for a faulty declaration."""


class Invalid(ValueError):
    """A message is not a valid event. The text names the field and the cause."""


class BadDeclaration(TypeError):
    """A projector, row or event type cannot work as written. The text says what to change."""


def storable(text: str) -> str:
    """Escape NUL and lone surrogates, which an error text can quote but PostgreSQL cannot store."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
