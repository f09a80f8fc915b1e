"""The reference pages that are generated from the code. Each module here has a `PAGE` and a `render()`."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

REFERENCE = Path(__file__).parent.parent / "reference"
NOTICE = "<!-- Generated from the code by `make docs`. Edit the code, not this page. -->\n\n"


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    names = (one.name for one in iter_modules(__path__) if not one.name.startswith("_"))
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {REFERENCE / module.PAGE: NOTICE + module.render() for module in modules}
