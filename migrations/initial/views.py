"""The views. The plural ones are public, and the same on both databases; the singular ones serve them.

`CROSS JOIN` fixes the order of a join on SQLite, which keeps no statistics here: from a study to its jobs,
and from a job to its rows.
"""

from collections.abc import Iterator

from registry.migrations.views import of_output

_NOW = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
}

# JSON is text on both databases. This lets `labels ->> 'arm'` work on Postgres as it does on SQLite.
_POSTGRES_JSON = (
    "CREATE FUNCTION sealbook_json_field(text, text) RETURNS text LANGUAGE sql IMMUTABLE STRICT "
    "AS $$SELECT CAST($1 AS json) ->> $2$$",
    "CREATE OPERATOR ->> (LEFTARG = text, RIGHTARG = text, FUNCTION = sealbook_json_field)",
)

_STATE = "o.arm, o.seed, o.endpoint"
_SCORES = "o.n, o.coverage, o.accuracy, o.ce, o.harmed, o.repaired, o.reference"
_MASK = f"{_STATE}, o.split, o.scope, o.mask, o.bits, {_SCORES}, o.macs"


def _dollars(micros: str) -> str:
    return f"CAST({micros} AS double precision) / 1000000"


_VIEWS = {
    "named_version": """
        SELECT v.id AS version_id, v.number AS version,
            CASE WHEN v.number = (SELECT max(w.number) FROM study_version w WHERE w.study = v.study)
                THEN v.study ELSE v.study || '@' || v.number END AS study
        FROM study_version v""",
    # A held-out job is shown only where it is cleared, though another study may have run it. The latest
    # rehearsal is shown until the real opening.
    "study_job": """
        SELECT v.study, v.version, v.version_id, m.stage, m.job_id, m.rehearsed, m.seq,
            j.params, j.arm, j.seed, j.sealed, j.source_sha256, j.function, j.job_key,
            CASE WHEN j.sealed = 0 OR EXISTS (
                SELECT 1 FROM clearance c WHERE c.job_id = m.job_id AND c.version_id = m.version_id
            ) THEN 1 ELSE 0 END AS shown
        FROM named_version v CROSS JOIN member m CROSS JOIN job j
        WHERE m.version_id = v.version_id AND j.id = m.job_id AND (m.rehearsed = 0 OR (
            m.event = (SELECT max(r.event) FROM rehearsal r WHERE r.version_id = m.version_id)
            AND NOT EXISTS (SELECT 1 FROM opening o WHERE o.version_id = m.version_id)))""",
    "attempt_state": """
        SELECT a.id AS attempt_id, a.job_id, a.version_id, a.stage, a.event, a.host, a.device, a.hardware,
            coalesce(e.status, CASE WHEN l.expires_at > (SELECT now FROM clock) THEN 'running' END, 'lost')
                AS status,
            e.reason, e.exit_code, e.seconds, e.engine, e.packages, e.event AS ended, l.progress
        FROM attempt a
        LEFT JOIN ending e ON e.attempt_id = a.id
        LEFT JOIN lease l ON l.attempt_id = a.id""",
    "jobs": """
        SELECT s.study, s.version, s.stage, s.job_id, s.params, s.arm, s.seed,
            coalesce(
                CASE WHEN e.status IN ('done', 'diverged', 'failed') THEN e.status END,
                CASE WHEN l.expires_at > (SELECT now FROM clock) THEN 'running' END,
                'pending') AS status,
            (SELECT count(*) FROM attempt b WHERE b.job_id = s.job_id AND s.shown = 1) AS attempts,
            a.host, a.device, a.hardware, e.engine, e.seconds, e.reason, s.sealed AS held_out,
            s.rehearsed AS rehearsal, s.function, s.source_sha256, s.job_key, s.seq AS position
        FROM study_job s
        LEFT JOIN attempt a
            ON a.id = (SELECT max(b.id) FROM attempt b WHERE b.job_id = s.job_id AND s.shown = 1)
        LEFT JOIN ending e ON e.attempt_id = a.id
        LEFT JOIN lease l ON l.attempt_id = a.id""",
    "attempts": f"""
        SELECT v.study, v.version, a.stage, a.job_id, a.attempt_id, a.status, a.reason, a.host, a.device,
            a.hardware, a.engine, a.packages, e.happened_at AS started_at, a.seconds, a.progress,
            a.event AS reservation_id, r.budget, {_dollars("r.micros")} AS reserved
        FROM attempt_state a
        JOIN named_version v ON v.version_id = a.version_id
        JOIN event e ON e.id = a.event
        JOIN reservation r ON r.event = a.event""",
    "metrics": f"""
        {of_output("metric", "s.arm, s.seed, o.name, o.step, o.value, o.kind")}
        UNION ALL
        SELECT s.study, s.version, s.stage, s.job_id, s.arm, s.seed, o.name, o.step, o.value, o.kind
        FROM lease l CROSS JOIN study_job s CROSS JOIN live_metric o
        WHERE s.job_id = l.job_id AND s.shown = 1 AND o.attempt_id = l.attempt_id
            AND l.expires_at > (SELECT now FROM clock)""",
    "artifacts": of_output("saved", "s.arm, s.seed, o.name, o.sha256"),
    "checkpoints": of_output("checkpoint", f"{_STATE}, o.epoch, o.sha256"),
    "mask_outcomes": of_output("mask_outcome", f"{_MASK}, o.arrays_sha256"),
    "class_outcomes": of_output("class_outcome", f"{_MASK}, o.label, o.arrays_sha256"),
    "policies": of_output(
        "policy",
        f"o.name, {_STATE}, o.spec, "
        "(SELECT f.sha256 FROM manifest f WHERE f.version_id = s.version_id) AS freeze_sha256",
    ),
    "policy_outcomes": of_output(
        "policy_outcome", f"o.name, {_STATE}, o.split, {_SCORES}, o.cost, o.arrays_sha256"
    ),
    "certificates": of_output(
        "certificate",
        f"o.name, {_STATE}, o.split, o.loss, o.alpha, o.delta, o.n, o.candidates, o.passed, o.choice, o.note",
    ),
    "timings": of_output(
        "timing", f"o.name, {_STATE}, o.labels, o.pass_index, o.seconds, o.items, o.hardware"
    ),
    "results": """
        SELECT s.study, s.version, s.stage, s.job_id, o.id AS result_id, o.name, o.labels,
            o.estimate, o.low, o.high, o.n, o.missing,
            CASE WHEN s.sealed = 0 THEN 'development'
                WHEN c.reasons IS NOT NULL THEN 'exploratory'
                WHEN EXISTS (
                    SELECT 1 FROM primary_name p WHERE p.version_id = c.opened_version_id AND p.name = o.name
                ) THEN 'confirmatory'
                ELSE 'prespecified' END AS standing,
            c.reasons, o.predicted,
            CASE WHEN o.predicted IS NULL THEN NULL
                WHEN o.low > 0 THEN CASE o.predicted WHEN 'positive' THEN 'supported' ELSE 'opposite' END
                WHEN o.high < 0 THEN CASE o.predicted WHEN 'negative' THEN 'supported' ELSE 'opposite' END
                ELSE 'unresolved' END AS verdict,
            o.note, o.by_seed,
            (SELECT p.seq + 1 FROM primary_name p WHERE p.version_id = s.version_id AND p.name = o.name)
                AS primary_rank,
            s.arm, s.seed, s.params
        FROM study_job s CROSS JOIN result o
        LEFT JOIN clearance c ON c.job_id = s.job_id AND c.version_id = s.version_id
        WHERE o.job_id = s.job_id AND s.shown = 1""",
    "studies": """
        SELECT n.study, n.version, v.question, e.happened_at AS registered_at, v.amendment,
            (SELECT g.happened_at FROM event g WHERE g.id = f.event) AS frozen_at,
            (SELECT min(g.happened_at) FROM opening o JOIN event g ON g.id = o.event
                WHERE o.version_id = v.id) AS opened_at,
            f.sha256 AS freeze_sha256, v.protocol_sha256, v.protocol, v.facts, v.git_commit, v.git_dirty
        FROM named_version n
        JOIN study_version v ON v.id = n.version_id
        JOIN event e ON e.id = v.event
        LEFT JOIN manifest f ON f.version_id = v.id""",
    "splits": """
        SELECT v.study, v.version, s.name AS split, s.held_out, s.n, s.sha256
        FROM named_version v JOIN split s ON s.version_id = v.version_id""",
    "sources": "SELECT source_sha256, path, sha256 FROM source_file",
    "openings": """
        SELECT v.study, v.number AS version, o.split, f.sha256 AS freeze_sha256, e.happened_at AS opened_at
        FROM opening o
        JOIN study_version v ON v.id = o.version_id
        JOIN manifest f ON f.version_id = o.version_id
        JOIN event e ON e.id = o.event""",
    "events": "SELECT id AS event_id, kind, subject, happened_at, sha256 FROM event",
    "spend": f"""
        SELECT n.name AS budget, {_dollars("b.cap")} AS cap, {_dollars("b.guard")} AS guard,
            {_dollars("(SELECT coalesce(sum(r.micros), 0) FROM reservation r WHERE r.budget = n.name)")}
                AS reserved,
            {_dollars("(SELECT m.total FROM meter m WHERE m.budget = n.name ORDER BY m.event DESC LIMIT 1)")}
                AS metered,
            {_dollars("coalesce(b.hourly, 0)")} AS hourly, b.allowance
        FROM (
            SELECT name, max(event) AS event FROM budget GROUP BY name
            UNION ALL
            SELECT 'local', NULL WHERE EXISTS (SELECT 1 FROM reservation WHERE budget = 'local')
        ) n LEFT JOIN budget b ON b.event = n.event""",
}


def statements(dialect: str) -> Iterator[str]:
    if dialect == "postgresql":
        yield from _POSTGRES_JSON
    # Leases go by the database's clock, which all hosts share.
    yield f"CREATE VIEW clock AS SELECT {_NOW[dialect]} AS now"
    for name, select in _VIEWS.items():
        yield f"CREATE VIEW {name} AS {select}"
