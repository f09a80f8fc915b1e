"""For the pytest fixture: an entry that one test left uncommitted is dropped if a later test commits it."""

from tasks.db.database import Statements

IDS = "inbox_id_seq"  # A stale entry is known by its id, so this must not be reset between tests.

_INSTALL = """
    CREATE SEQUENCE {schema}.last_stale MINVALUE 0;
    CREATE FUNCTION {schema}.drop_stale() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS 'BEGIN
        DELETE FROM projection_engine.inbox WHERE id = new.id AND id <= (SELECT last_value FROM {schema}.last_stale);
        RETURN NULL;
    END';
    CREATE CONSTRAINT TRIGGER drop_stale AFTER INSERT ON projection_engine.inbox INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION {schema}.drop_stale()
"""


def install(tx: Statements, schema: str) -> None:
    tx.run(_INSTALL.format(schema=schema))


def mark(tx: Statements, schema: str) -> None:
    """Mark every entry that has been recorded so far as stale."""
    tx.run(f"SELECT setval('{schema}.last_stale', last_value) FROM projection_engine.{IDS} WHERE is_called")
