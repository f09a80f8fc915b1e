"""What can be wrong with a message or a declaration."""


class Invalid(ValueError):
    """A message is no valid event. The text names the field and the cause."""


class BadDeclaration(TypeError):
    """A projector, row or event type cannot work as written. The text says what to change."""
