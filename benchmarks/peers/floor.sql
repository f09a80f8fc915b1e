-- The read models from scratch, for well-formed events in UTC days: no validation, no duplicates, no second batch.
SET LOCAL work_mem = '256MB';

CREATE UNLOGGED TABLE e AS
SELECT sent.*, coalesce(ended_at, occurred_at) AT TIME ZONE coalesce(timezone, 'UTC') AS local
FROM events, jsonb_to_record(document) AS sent (
    event_type text, event_id text, occurred_at timestamptz, aggregate_version int, timezone text,
    user_id text, item_id text, progress_id text, session_id text, session_type text, planned_items int,
    study_type text, recall_quality int, response_time_ms int, scheduled_for timestamptz, interval_days float,
    easiness_factor float, repetition_number int, duration_seconds int, ended_at timestamptz, items_studied int,
    completion_reason text, entry_id text, title text, category text, tags text[]
);
ANALYZE e (event_type, user_id, item_id, session_id);

INSERT INTO item_progress_view
SELECT user_id, item_id, counted.progress_id, total, successful, coalesce(response_time / timed, 0), last_reviewed,
       coalesce(repetition_number, 0), coalesce(easiness_factor, 2.5), coalesce(interval_days, 0), scheduled_for,
       CASE WHEN total = 0 THEN 0.5
            ELSE least(1, 0.7 * (successful::float / total) + 0.3 * least(1, coalesce(interval_days, 0) / 30)) END,
       least(1, greatest(0, 1 - (coalesce(easiness_factor, 2.5) - 1.3) / 2.7)), first, last,
       timed, coalesce(response_time, 0), (scheduled_for AT TIME ZONE coalesce(timezone, 'UTC'))::date, ''
FROM (
    SELECT user_id, item_id, min(progress_id) AS progress_id, count(recall_quality) AS total,
           count(*) FILTER (WHERE recall_quality >= 3) AS successful, count(response_time_ms) AS timed,
           sum(response_time_ms) AS response_time, min(occurred_at) AS first, max(occurred_at) AS last,
           max(occurred_at) FILTER (WHERE recall_quality IS NOT NULL) AS last_reviewed
    FROM e WHERE progress_id IS NOT NULL GROUP BY user_id, item_id
) counted LEFT JOIN (
    SELECT DISTINCT ON (user_id, item_id) user_id, item_id, repetition_number, easiness_factor, interval_days,
           scheduled_for, timezone
    FROM e WHERE event_type = 'ReviewScheduled'
    ORDER BY user_id, item_id, coalesce(aggregate_version, 0) DESC, occurred_at DESC, event_id DESC
) latest USING (user_id, item_id);

INSERT INTO user_item_totals
SELECT user_id, coalesce(items, 0), coalesce(mastered, 0), coalesce(total, 0), coalesce(successful, 0), last
FROM (SELECT user_id, max(occurred_at) AS last FROM e WHERE user_id IS NOT NULL GROUP BY user_id) seen LEFT JOIN (
    SELECT user_id, count(*) AS items, count(*) FILTER (WHERE repetition_number >= 3 AND interval_days >= 30) AS mastered,
           sum(total_reviews) AS total, sum(successful_reviews) AS successful
    FROM item_progress_view GROUP BY user_id
) counted USING (user_id);

WITH latest AS (
    SELECT DISTINCT ON (event_type, user_id, session_id) * FROM e WHERE event_type LIKE 'LearningSession%'
    ORDER BY event_type, user_id, session_id, coalesce(aggregate_version, 0) DESC, occurred_at DESC, event_id DESC
), sessions AS (
    SELECT user_id, session_id, started.occurred_at AS started_at, started.session_type, started.planned_items, recalls,
           coalesce(ended.ended_at, ended.occurred_at) AS ended_at, ended.duration_seconds / 60 AS minutes,
           ended.completion_reason, seconds
    FROM (
        SELECT user_id, session_id, count(recall_quality) AS recalls, sum(duration_seconds) AS seconds
        FROM e WHERE session_id IS NOT NULL AND event_type <> 'ItemStudied' GROUP BY user_id, session_id
    ) named
    LEFT JOIN (SELECT * FROM latest WHERE event_type = 'LearningSessionStarted') started USING (user_id, session_id)
    LEFT JOIN (SELECT * FROM latest WHERE event_type = 'LearningSessionCompleted') ended USING (user_id, session_id)
), totals AS (
    INSERT INTO user_session_totals
    SELECT user_id, count(*) - count(ended_at), coalesce(sum(seconds), 0) FROM sessions GROUP BY user_id
)
INSERT INTO learning_session_view
SELECT user_id, session_id, started_at, session_type, planned_items, recalls, ended_at, minutes, completion_reason,
       CASE WHEN ended_at IS NULL THEN 'active' ELSE 'completed' END, '', ''
FROM sessions;

INSERT INTO learning_stats_daily
SELECT user_id, date, sum(q0), sum(q1), sum(q2), sum(q3), sum(q4), sum(q5),
       coalesce(jsonb_object_agg(hour, recalls) FILTER (WHERE recalls > 0), '{}'),
       sum(new), sum(studied - new), sum(completions), coalesce(sum(items), 0),
       coalesce(sum(seconds), 0)::bigint / 60, coalesce(sum(seconds), 0)
FROM (
    SELECT user_id, local::date AS date, date_part('hour', local)::int AS hour, count(recall_quality) AS recalls,
           count(*) FILTER (WHERE recall_quality = 0) AS q0, count(*) FILTER (WHERE recall_quality = 1) AS q1,
           count(*) FILTER (WHERE recall_quality = 2) AS q2, count(*) FILTER (WHERE recall_quality = 3) AS q3,
           count(*) FILTER (WHERE recall_quality = 4) AS q4, count(*) FILTER (WHERE recall_quality = 5) AS q5,
           count(*) FILTER (WHERE study_type = 'FirstTime') AS new,
           count(*) FILTER (WHERE event_type = 'ItemStudied') AS studied,
           count(duration_seconds) AS completions, sum(items_studied) AS items, sum(duration_seconds) AS seconds
    FROM e WHERE event_type IN ('ItemStudied', 'ItemRecalled', 'LearningSessionCompleted') GROUP BY 1, 2, 3
) hours GROUP BY user_id, date;

INSERT INTO user_study_days
SELECT user_id, last, longest, latest, ARRAY(SELECT unnest(bounds)), timezone, ''
FROM (
    SELECT user_id, max(last) AS last, max(days) AS longest, (array_agg(days ORDER BY last DESC))[1] AS latest,
           array_agg(ARRAY[after - days, after] ORDER BY last) AS bounds
    FROM (
        SELECT user_id, max(date) AS last, max(date) - date '0001-01-01' + 2 AS after, count(*) AS days FROM (
            SELECT user_id, date, date - (row_number() OVER (PARTITION BY user_id ORDER BY date))::int AS run
            FROM learning_stats_daily
        ) dated GROUP BY user_id, run
    ) runs GROUP BY user_id
) streaks JOIN (
    SELECT DISTINCT ON (user_id) user_id, timezone FROM e
    WHERE event_type IN ('ItemStudied', 'ItemRecalled', 'LearningSessionCompleted')
    ORDER BY user_id, occurred_at DESC, event_id DESC
) zones USING (user_id);

INSERT INTO item_mapping
SELECT DISTINCT ON (item_id) item_id, entry_id, title, category, coalesce(tags, '{}'), ''
FROM e WHERE event_type = 'VocabularyItemCreated'
ORDER BY item_id, coalesce(aggregate_version, 0) DESC, occurred_at DESC, event_id DESC;
