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
# The fields that are not null, by their names in lower case with no `_` or `-`. The object may be JSON in a string.
_FIELDS_IN = """
    CREATE FUNCTION projection_engine.fields_in(sent jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
    BEGIN
        IF jsonb_typeof(sent) = 'object' THEN
            RETURN (SELECT jsonb_object_agg(translate(lower(key COLLATE "C"), '_-', ''), value)
                    FROM jsonb_each(sent) WHERE value <> 'null');
        ELSIF jsonb_typeof(sent) = 'string' AND sent #>> '{}' ~ '^[[:space:]]*[{"]' THEN
            BEGIN
                RETURN projection_engine.fields_in((sent #>> '{}')::jsonb);
            EXCEPTION WHEN data_exception OR program_limit_exceeded THEN NULL;
            END;
        END IF;
        RETURN NULL;
    END $$
"""
# The parser lets a plain name win, so filling one in must not hide an id or a time that came in another form. This
# looks where `models.events.unwrapping` does, in the same order. It does not know the types, so in an event that names
# none, any object at the top may be a wrapper. Beside a plain `event_type`, the names `id` and `time` are the app's
# own, since a trigger's `to_jsonb(new)` often has an `id` that is the row's.
_ENVELOPE = """
    WITH RECURSIVE layers (name, depth, fields, is_sure) AS (
        SELECT '' COLLATE "C", 0, projection_engine.fields_in(event), true
        UNION ALL SELECT key, depth + 1, projection_engine.fields_in(value), is_wrapper
        FROM layers, jsonb_each(fields), coalesce(fields ->> 'eventtype', fields ->> 'type') type_name, LATERAL (
            SELECT key IN ('metadata', 'data', 'payload') OR key = translate(lower(type_name), '_-', '')
                OR depth = 0 AND fields - 'metadata' - key = '{}'
        ) known (is_wrapper)
        WHERE depth < 5 AND name <> 'metadata' AND (is_wrapper OR depth = 0 AND type_name IS NULL)
    ), short AS (
        SELECT * FROM layers WHERE is_sure
            AND (NOT is_typed OR fields ? 'specversion' OR name = 'metadata' AND NOT event ?| '{id,time}')
    )
    SELECT coalesce(
        (SELECT fields -> 'eventid' FROM layers WHERE fields ? 'eventid' ORDER BY name = 'metadata', depth LIMIT 1),
        (SELECT fields -> 'id' FROM short WHERE fields ? 'id'
         ORDER BY CASE WHEN fields ? 'specversion' THEN -depth END, depth > 0, name <> 'metadata', depth LIMIT 1)
    ), EXISTS (SELECT FROM layers WHERE fields ? 'occurredat' UNION ALL SELECT FROM short WHERE fields ? 'time')
"""
_RECORD = f"""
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
            -- The query takes longer than all the rest, and most events have nothing for it to find.
            IF NOT is_typed OR (event - 'event_id' - 'occurred_at')::text COLLATE "C"
                ~* 'event[_-]*id|occurred[_-]*at|metadata|specversion'
            THEN
                {_ENVELOPE} INTO event_id, has_time;
            END IF;
            IF event_id IS NULL THEN
                event_id := to_jsonb(gen_random_uuid());
                event := event || jsonb_build_object('event_id', event_id);
            END IF;
            IF NOT has_time THEN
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
        RETURN event_id #>> '{{}}';
    END $$;
    REVOKE EXECUTE ON FUNCTION projection_engine.record FROM PUBLIC
"""


def upgrade() -> None:
    for statements in (_TABLE, _FIELDS_IN, _RECORD):
        op.execute(statements)
