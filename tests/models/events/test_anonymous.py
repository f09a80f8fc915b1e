import json
import re
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import msgspec
import pytest
from msgspec import Meta

from models import Event, Id, NotPersonal, Personal
from models.errors import BadDeclaration
from models.events.anonymous import Anonymiser
from models.events.documents import encoded
from models.events.message import Message
from models.events.parsing import Parser
from tests.events import amended, event

DEVICE = "0f8fad5b-d9cb-469f-a165-70867728950e"


class Desk(msgspec.Struct, tag=True):
    room: str
    kind: Annotated[str, NotPersonal] = ""


class Bench(msgspec.Struct, tag=True):
    item_id: int


class Mark(NamedTuple):
    subject: str
    score: int


class Enrolled(Event, frozen=True):
    user_id: Id
    class_id: str = ""
    teacher_id: Id | None = None
    plan: str = "basic"
    level: Annotated[str | None, NotPersonal] = None
    labels: Annotated[dict[str, list[Id | int]], NotPersonal] = {}
    clubs: tuple[str, ...] = ()
    scores: dict[str, int] = {}
    seat: Desk | Bench | None = None
    marks: tuple[Mark, ...] = ()
    extra: dict[str, Any] = {}
    device: UUID | None = None
    shift: Literal["am", "pm"] = "am"
    age: Annotated[int | None, Personal] = None
    born: Annotated[date | None, Personal] = None


class Placed(Event, frozen=True):
    user_id: Id
    country: Annotated[str, Meta(max_length=2)] | None = None
    essay: Annotated[str, Meta(min_length=40)] | None = None
    code: Annotated[str, Meta(pattern=r"^cls_[A-Z]{2}-\d+$")] | None = None
    kana: Annotated[str, Meta(pattern="^[ァ-ヶ]+$")] | None = None
    link: str | None = None

    def check(self, received_at):
        if self.link and not self.link.startswith("https:"):
            raise ValueError("link is no address")


class Renamed(Event, frozen=True):
    user_id: Id
    topic: str = ""
    age: Annotated[int | None, Personal] = None

    @staticmethod
    def upcast(fields):
        return {{"subject": "topic", "years": "age"}.get(name, name): value for name, value in fields.items()}


class Numbered(Event, frozen=True):
    user_id: Id
    seconds: int
    topic: str
    adult: bool = False
    born: Annotated[date | None, Personal] = None

    @staticmethod
    def upcast(fields):
        if fields["schema"] == "v1":
            old = fields["old"]
            fields |= {"seconds": old["minutes"] * 60, "topic": old["subject"], "born": date(old["year"], 1, 1)}
        if fields["schema"] == "v2":
            fields |= {"adult": fields["year"] == 1987, "born": date(fields["year"], 1, 1)}
        return fields


PARSER = Parser([Enrolled, Placed, Renamed, Numbered])


@pytest.fixture
def anonymiser():
    return Anonymiser(PARSER, b"secret")


def copied(anonymiser, sent):
    """The exported text, and the event that `ingest` makes of it."""
    data = encoded(anonymiser.event(sent))
    return data.decode(), PARSER.parse(Message(data)).event


def test_one_text_has_one_pseudonym_wherever_it_stands(anonymiser):
    sent = event("Enrolled", user_id=DEVICE, class_id="SECRET", teacher_id="SECRET", clubs=["SECRET", ""], plan="basic")
    sent |= {"scores": {"SECRET": 3}, "seat": {"type": "Desk", "room": "SECRET", "kind": "tall"}, "shift": "pm"}
    sent |= {"marks": [["SECRET", 7]], "extra": {"SECRET": ["SECRET", 5551234, True]}, "device": DEVICE.upper()}
    sent |= {"level": "B1", "labels": {"pets": ["SECRET", 2]}, "age": 11, "born": "2013-02-03", "other": "SECRET"}
    text, got = copied(anonymiser, sent | {"projections_redacted": ["SECRET"]})
    name = got.class_id
    assert re.fullmatch("[0-9a-f]{32}", name) and not re.search("SECRET|0f8fad|age|born", text, re.IGNORECASE)
    assert (got.teacher_id, got.clubs, got.scores, got.marks) == (name, (name, ""), {name: 3}, (Mark(name, 7),))
    assert (got.seat, got.extra, got.labels) == (Desk(name, "tall"), {name: [name, True]}, {"pets": [name, 2]})
    assert (got.plan, got.level, got.shift, str(got.device)) == ("basic", "B1", "pm", got.user_id)
    assert copied(anonymiser, amended(sent))[1].event == json.loads(text)
    assert copied(Anonymiser(PARSER, b"another"), sent)[1].class_id != name
    assert copied(anonymiser, sent | {"seat": {"type": "Bench", "item_id": 4}})[1].seat.item_id != 4
    assert anonymiser.report() == []


def test_text_that_todays_class_would_not_take_is_left_out(anonymiser):
    made = anonymiser.event(event("Enrolled", user_id="ann", scores={"a": "SECRET"}, shift="SECRET", seat=["SECRET"]))
    assert "SECRET" not in json.dumps(made)


def test_a_pseudonym_meets_the_constraints_and_is_still_the_same_elsewhere(anonymiser):
    fields = {"country": "JP", "essay": "word " * 9, "code": "cls_AB-123456"}
    _, got = copied(anonymiser, event("Placed", user_id="ann", **fields))
    _, other = copied(anonymiser, event("Enrolled", user_id="JP", clubs=list(fields.values())))
    assert other.clubs == (other.user_id, got.essay, got.code) and other.user_id == got.country
    assert set(other.clubs).isdisjoint(fields.values()) and anonymiser.report() == []
    short = [anonymiser.pseudonym(chr(0x3400 + number)) for number in range(2000)]
    assert len(set(short)) == 2000 and set(map(len, short)) == {2}


def test_what_the_copy_will_lack_is_reported(anonymiser):
    assert copied(anonymiser, event("Placed", user_id="ann", kana="ヤマダタロウ"))[1].kana is None
    for link in ("https://a", "https://b"):
        anonymiser.event(event("Placed", user_id="ann", link=link))
    assert anonymiser.report()[:-1] == [
        "2 events of the type 'Placed': rejected by `ingest`, since link is no address",
        "1 event of the type 'Placed': kana is left out, because no pseudonym fits its constraints",
    ]


def test_an_old_version_keeps_its_groups_and_figures_and_no_personal_number(anonymiser):
    maths = anonymiser.pseudonym("maths")
    text, got = copied(anonymiser, event("Renamed", user_id="ann", subject="maths", years=11, phone=5551234))
    assert (got.topic, got.age) == (maths, None) and not re.search("years|phone", text)
    old = {"minutes": 5, "subject": "maths", "year": 1987, "SECRET": 9}
    text, got = copied(anonymiser, event("Numbered", user_id="ann", schema="v1", old=old, phone=5551234))
    assert (got.seconds, got.topic) == (300, maths)
    assert json.loads(text)["old"] == {"minutes": 5, "subject": maths, "year": 1} and "phone" not in text
    assert anonymiser.report() == []
    made = anonymiser.event(event("Numbered", user_id="ann", schema="v2", seconds=1, topic="maths", year=1987))
    assert "year" not in made and "born" not in made and "rejected by `ingest`" in anonymiser.report()[0]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Annotated[str | None, Personal, NotPersonal], "both Personal and NotPersonal"),
        (Annotated[Annotated[str, NotPersonal] | None, Personal], "both Personal and NotPersonal"),
        (NotPersonal, r"write `name: Annotated\[str, NotPersonal\]`"),
    ],
)
def test_a_mark_that_cannot_work_is_refused(kind, cause):
    with pytest.raises(BadDeclaration, match=cause):
        Parser([msgspec.defstruct("Named", [("name", kind, None)], bases=(Event,), frozen=True)])
