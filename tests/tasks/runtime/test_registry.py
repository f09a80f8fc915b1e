import pytest


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1", "has no projector, event type or other declaration"),
        ("from models import Projector\nidle = Projector('idle')", "the projector idle has no fold"),
        ("from models import Projector\nProjector('a', view={})", "argument 'view' (MODULE.py, line 2)"),
        ("from models import Projector\n@Projector('a')\ndef fold(): ...", "not callable (MODULE.py, line 2)"),
        ("from models import Projector\n\nProjector('A')", "digits and _ (MODULE.py, line 3)"),
        ("def broken(:", "SyntaxError: invalid syntax (MODULE.py, line 1)"),
        ("from models import Event\nclass E(Event, frozen=True):\n x: str | bytes", "the event type E cannot be read"),
    ],
    ids=["nothing", "no_fold", "unknown_option", "no_on", "bad_name", "syntax", "union"],
)
def test_a_mistake_in_a_projector_module_is_named_with_its_line(site, request, text, words):
    module = site.folder / f"mistake_{request.node.callspec.id}.py"
    module.write_text(text)
    site.variables["PROJECTOR_MODULES"] = str(module)
    assert words.replace("MODULE", module.stem) in site.cli("status", status=1).output
