"""What a check of the engine's records finds."""

from dataclasses import dataclass


@dataclass
class Fault:
    key: str | None
    text: str
    mended: bool = False
