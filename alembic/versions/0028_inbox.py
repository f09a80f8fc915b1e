"""The inbox, and the function by which an app records an event in it."""

from alembic import op

revision = "0028"
down_revision = "0027"

_TABLE = """
    CREATE TABLE projection_engine.inbox (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        xid bigint NOT NULL DEFAULT pg_current_xact_id()::text::bigint,
        recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        event text NOT NULL,
        erased_keys text[]
    ) WITH (vacuum_truncate = off);
    CREATE INDEX inbox_by_transaction ON projection_engine.inbox (xid);
    CREATE INDEX inbox_of_the_erased ON projection_engine.inbox (id) WHERE erased_keys IS NOT NULL
"""
# The parser lets a plain name win, so filling one in must not hide an id or a time that came in another form. Those are
# in any spelling, and at the top or in a wrapper. The names `id` and `time` count only without a plain `event_type`,
# since a trigger's `to_jsonb(new)` often has an `id` that is the row's.
_RECORD = """
    CREATE FUNCTION projection_engine.record(event jsonb) RETURNS text
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        event_id jsonb := nullif(event -> 'event_id', 'null');
        has_time boolean := nullif(event -> 'occurred_at', 'null') IS NOT NULL;
        is_typed boolean := event ? 'event_type';
        entry text;
    BEGIN
        IF event IS NULL THEN
            RAISE null_value_not_allowed USING MESSAGE = 'projection_engine.record was given NULL in place of an event';
        END IF;
        IF jsonb_typeof(event) = 'object' AND (event_id IS NULL OR NOT has_time) THEN
            -- The query takes twice as long as all the rest, and most events have nothing for it to find.
            IF NOT is_typed
                OR (event - 'event_id' - 'occurred_at')::text COLLATE "C" ~* '"(event[_-]*id|occurred[_-]*at)"'
            THEN
                WITH outer_fields AS (
                    SELECT translate(lower(key COLLATE "C"), '_-', '') AS name, value FROM jsonb_each(event)
                ), fields AS (
                    SELECT name, value, 0 AS depth FROM outer_fields
                    UNION ALL SELECT translate(lower(own.key COLLATE "C"), '_-', ''), own.value, 1
                    FROM outer_fields, jsonb_each(value) own
                    WHERE jsonb_typeof(outer_fields.value) = 'object' AND (
                        name IN ('metadata', 'data', 'payload') OR (SELECT count(*) FROM outer_fields) = 1)
                )
                SELECT (array_agg(value ORDER BY name = 'id', depth)
                        FILTER (WHERE name = 'eventid' OR name = 'id' AND NOT is_typed))[1],
                       bool_or(name = 'occurredat' OR name = 'time' AND NOT is_typed)
                INTO event_id, has_time FROM fields WHERE value <> 'null';
            END IF;
            IF event_id IS NULL THEN
                event_id := to_jsonb(gen_random_uuid());
                event := event || jsonb_build_object('event_id', event_id);
            END IF;
            IF has_time IS NOT TRUE THEN
                event := event || jsonb_build_object('occurred_at',
                    to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'));
            END IF;
        END IF;
        entry := event::text;
        IF octet_length(entry) > 10000000 THEN
            RAISE program_limit_exceeded
                USING MESSAGE = 'projection_engine.record was given over 10 MB; an event holds 1 MB';
        END IF;
        INSERT INTO projection_engine.inbox (event) VALUES (entry);
        RETURN event_id #>> '{}';
    END $$;
    REVOKE EXECUTE ON FUNCTION projection_engine.record FROM PUBLIC
"""


def upgrade() -> None:
    op.execute(_TABLE)
    op.execute(_RECORD)
