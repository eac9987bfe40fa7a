"""What Sealbook 0.2 adds to the schema."""

from collections.abc import Iterator

from registry.migrations import apply, triggers, views
from registry.migrations.tables import NewTables

revision = "0002"
down_revision = "0001"

new = NewTables()
new.scientific("version_release", "version_id:i number:t protocols:t", "version_id")
new.scientific("look", "attempt_id:i job_id:i kind:t", job="job_id")
new.scientific(
    "trace",
    "attempt_id:i root:t git_commit:t? git_dirty:i? began:r ended:r read_set:t? exposed:i splits:t",
    "attempt_id",
)
new.scientific("read_file", "read_set:t path:t sha256:t how:t writer_id:i?", "read_set path", how="how")
new.scientific("written_file", "attempt_id:i path_key:t path:t? sha256:t?", path="path_key")
new.scientific("kept_file", "sha256:t", "sha256")
new.scientific("snapshot", "version_id:i moment:t sha256:t", "version_id moment")
new.scientific("prior_opening", "version_id:i split:t opened_version_id:i", version="version_id")
new.scientific("caveat", "job_id:i version_id:i kind:t is_reason:i facts:t text:t", job="version_id job_id")
new.output("score", "name:t arm:t? seed:i? endpoint:t? split:t stands_for:t? n:i mean:r? arrays_sha256:t")
new.output("saved_file", "name:t position:i in_folder:i path:t size:i sha256:t")
new.output("trial", "params:t position:i name:t? value:r? kind:t")
new.output(
    "certified_risk",
    "name:t arm:t? seed:i? endpoint:t? split:t risk:t loss:t among:t alpha:r delta:r n:i passed_alone:i "
    "choice:i? harmed:i? repaired:i? answered:i?",
)
new.scientific("claim", "version_id:i name:t says:t", "version_id name")
new.scientific(
    "claim_result",
    "id:i version_id:i name:t as_of:i job_id:i rehearsed:i estimate:r? low:r? high:r? p:r? p_adjusted:r? "
    "alpha:r seeds:i? examples:i? n_groups:i? interval_over:t? by_seed:t verdict:t standing:t caveats:t "
    "reasons:t? remarks:t? note:t? detectable:r? with_more_seeds:r? with_more_examples:r?",
    "id",
    version="version_id event",
)
new.scientific("claim_input", "result_id:i job_id:i", result="result_id")
new.scientific(
    "attempt_metric",
    "attempt_id:i job_id:i name:t step:i? value:r? kind:t",
    attempt="attempt_id name",
)
new.scientific("note", "id:i version_id:i? job_id:i? author:t text:t", "id", job="job_id")
new.scientific(
    "recalled_opening",
    "event_sha256:t study:t number:i split:t opened_at:t n:i sha256:t digests_sha256:t identity_columns:t "
    "facts:t",
)
new.scientific("given_up", "version_id:i sha256:t size:i")
new.plain("live_output", "attempt_id:i position:i text:t", ("attempt_id", "position"))

_RULES = {
    "version_release": [triggers.FROZEN_VERSION],
    "caveat": [triggers.SEALED_JOB],
    "score": [triggers.SEALED_SPLIT],
    "certified_risk": [
        (
            "EXISTS (SELECT 1 FROM member m JOIN manifest f ON f.version_id = m.version_id "
            "WHERE m.job_id = new.job_id)",
            "no policy can be added after the freeze",
        )
    ],
    "claim": [triggers.FROZEN_VERSION],
    "claim_result": [triggers.SEALED_JOB],
    "attempt_metric": [
        (
            "EXISTS (SELECT 1 FROM job j WHERE j.id = new.job_id AND j.sealed = 1)",
            "no curve of a held-out attempt that did not finish",
        )
    ],
}

_CAVEATS = "FROM caveat k WHERE k.version_id = c.opened_version_id AND k.job_id = c.job_id AND k.is_reason = "
_JOINED = {
    "sqlite": "(SELECT group_concat(text, '; ') FROM (SELECT k.text {} ORDER BY k.event, k.seq))",
    "postgresql": "(SELECT string_agg(k.text, '; ' ORDER BY k.event, k.seq) {})",
}

# An interval of values that differ only by rounding has no width either.
_NO_WIDTH = "o.predicted IS NOT NULL AND o.high - o.low <= 1e-12 * abs(o.estimate)"
_NAMESAKES = """
    SELECT p.version_id, p.name, count(*) AS n
    FROM primary_name p CROSS JOIN member m CROSS JOIN result r
    WHERE m.version_id = p.version_id AND m.rehearsed = 0 AND r.job_id = m.job_id AND r.name = p.name
        AND EXISTS (SELECT 1 FROM clearance d WHERE d.job_id = m.job_id AND d.version_id = m.version_id)
    GROUP BY p.version_id, p.name HAVING count(*) > 1"""
# A rehearsal's verdicts are shown until the next rehearsal, or the opening.
_IS_SHOWN = """r.event = (SELECT max(l.event) FROM claim_result l WHERE l.version_id = r.version_id) AND (
    r.rehearsed = 0 OR (
        NOT EXISTS (SELECT 1 FROM opening g WHERE g.version_id = r.version_id)
        AND NOT EXISTS (SELECT 1 FROM rehearsal h WHERE h.version_id = r.version_id AND h.event > r.as_of)
    ))"""
_IS_OPENED = "EXISTS (SELECT 1 FROM clearance d WHERE d.version_id = v.version_id)"

_CLAIMS = f"""
    SELECT v.study, v.version, c.name, c.says, r.id AS result_id, r.estimate, r.low, r.high, r.p,
        r.p_adjusted, r.seeds, r.examples,
        coalesce(r.verdict, CASE WHEN {_IS_OPENED} THEN 'incomplete' END) AS verdict,
        r.standing, r.reasons, r.remarks,
        CASE WHEN r.id IS NULL AND {_IS_OPENED} THEN 'not computed yet: run the study again' ELSE r.note END
            AS note,
        r.interval_over, r.n_groups, r.alpha, r.by_seed, r.detectable, r.with_more_seeds,
        r.with_more_examples, c.seq + 1 AS position
    FROM named_version v CROSS JOIN claim c
    LEFT JOIN claim_result r ON r.version_id = c.version_id AND r.name = c.name AND {_IS_SHOWN}
    WHERE c.version_id = v.version_id"""


def _both(first: str, second: str) -> str:
    return f"coalesce({first} || coalesce('; ' || {second}, ''), {second})"


def _results(dialect: str) -> str:
    reasons, remarks = (_JOINED[dialect].format(_CAVEATS + flag) for flag in "10")
    shared = "(CAST(n.n AS text) || ' results share the primary name \"' || o.name || '\"')"
    no_width = f"CASE WHEN {_NO_WIDTH} THEN 'the values do not vary, so they give no verdict' END"
    return f"""
        SELECT s.study, s.version, s.stage, s.job_id, o.id AS result_id, o.name, o.labels,
            o.estimate, o.low, o.high, o.n, o.missing,
            CASE WHEN s.sealed = 0 THEN 'development'
                WHEN c.reasons IS NOT NULL OR EXISTS (SELECT 1 {_CAVEATS}1) THEN 'exploratory'
                WHEN EXISTS (
                    SELECT 1 FROM primary_name p WHERE p.version_id = c.opened_version_id AND p.name = o.name
                ) THEN 'confirmatory'
                ELSE 'prespecified' END AS standing,
            {_both(reasons, "c.reasons")} AS reasons, o.predicted,
            CASE WHEN o.predicted IS NULL THEN NULL
                WHEN {_NO_WIDTH} THEN 'unresolved'
                WHEN o.low > 0 THEN CASE o.predicted WHEN 'positive' THEN 'supported' ELSE 'opposite' END
                WHEN o.high < 0 THEN CASE o.predicted WHEN 'negative' THEN 'supported' ELSE 'opposite' END
                ELSE 'unresolved' END AS verdict,
            {_both("o.note", no_width)} AS note, o.by_seed,
            (SELECT p.seq + 1 FROM primary_name p WHERE p.version_id = s.version_id AND p.name = o.name)
                AS primary_rank,
            s.arm, s.seed, s.params, {_both(remarks, shared)} AS remarks,
            CAST('seeds' AS text) AS interval_over, n.n AS namesakes
        FROM study_job s CROSS JOIN result o
        LEFT JOIN clearance c ON c.job_id = s.job_id AND c.version_id = s.version_id
        LEFT JOIN ({_NAMESAKES}) n ON n.version_id = s.version_id AND n.name = o.name AND s.sealed = 1
        WHERE o.job_id = s.job_id AND s.shown = 1
        UNION ALL
        SELECT v.study, v.version,
            (SELECT min(m.stage) FROM member m WHERE m.version_id = r.version_id AND m.job_id = r.job_id),
            r.job_id, r.id, r.name, '{{}}', r.estimate, r.low, r.high, coalesce(r.seeds, 0), 0, r.standing,
            r.reasons, NULL, r.verdict, r.note, r.by_seed, NULL, NULL, NULL, '{{}}', r.remarks,
            r.interval_over, NULL
        FROM named_version v CROSS JOIN claim_result r WHERE r.version_id = v.version_id AND {_IS_SHOWN}"""


_ATTEMPTS = """
    SELECT v.study, v.version, a.stage, a.job_id, a.attempt_id, a.status, a.reason, a.host, a.device,
        a.hardware, a.engine, a.packages, e.happened_at AS started_at, a.seconds, a.progress,
        a.event AS reservation_id, r.budget, CAST(r.micros AS double precision) / 1000000 AS reserved,
        t.git_commit, t.git_dirty
    FROM attempt_state a
    JOIN named_version v ON v.version_id = a.version_id
    JOIN event e ON e.id = a.event
    JOIN reservation r ON r.event = a.event
    LEFT JOIN trace t ON t.attempt_id = a.attempt_id"""

_READS = """
    SELECT s.study, s.version, s.stage, s.job_id, f.path, f.sha256, f.how
    FROM study_job s CROSS JOIN ending e CROSS JOIN trace t CROSS JOIN read_file f
    WHERE s.shown = 1 AND e.finished_job_id = s.job_id AND t.attempt_id = e.attempt_id
        AND f.read_set = t.read_set"""

_ATTEMPT_METRICS = """
    SELECT s.study, s.version, s.stage, s.job_id, a.id AS attempt_id, e.status, s.arm, s.seed,
        o.name, o.step, o.value, o.kind
    FROM study_job s CROSS JOIN attempt a CROSS JOIN ending e CROSS JOIN attempt_metric o
    WHERE s.shown = 1 AND a.job_id = s.job_id AND e.attempt_id = a.id AND o.attempt_id = a.id"""

# A note on a study shows in the version that it was written on, and in every later one.
_NOTES = """
    SELECT v.study, v.version, n.job_id, n.id AS note_id, n.author, n.text, e.happened_at AS noted_at,
        first.number AS on_version
    FROM note n CROSS JOIN study_version first CROSS JOIN study_version later CROSS JOIN named_version v
        CROSS JOIN event e
    WHERE first.id = n.version_id AND later.study = first.study AND later.number >= first.number
        AND v.version_id = later.id AND e.id = n.event
    UNION ALL
    SELECT v.study, v.version, n.job_id, n.id, n.author, n.text, e.happened_at, NULL
    FROM named_version v CROSS JOIN note n CROSS JOIN event e
    WHERE e.id = n.event AND EXISTS (
        SELECT 1 FROM study_job s WHERE s.version_id = v.version_id AND s.job_id = n.job_id AND s.shown = 1
    )"""

# The partition has every column that queries filter jobs by, so that only those jobs' trials are numbered.
_TRIAL_COLUMNS = """s.arm, s.seed,
    dense_rank() OVER (PARTITION BY s.study, s.version, s.stage, s.job_id ORDER BY o.seq - o.position) - 1
        AS number,
    o.params, o.name, o.value, o.kind"""
_RISK_COLUMNS = """o.name, o.arm, o.seed, o.endpoint, o.split, o.risk, o.loss, o.among, o.alpha, o.delta, o.n,
    o.passed_alone, o.choice, o.harmed, o.repaired, o.answered"""


def definitions(dialect: str) -> Iterator[str]:
    yield from triggers.for_tables(new, dialect, _RULES)
    for name, select in {"results": _results(dialect), "attempts": _ATTEMPTS}.items():
        # Replacing a view keeps the rights granted on it, and any views of the user's that rest on it.
        if dialect == "postgresql":
            yield f"CREATE OR REPLACE VIEW {name} AS {select}"
        else:
            yield from (f"DROP VIEW {name}", f"CREATE VIEW {name} AS {select}")
    yield f"CREATE VIEW reads AS {_READS}"
    yield f"CREATE VIEW claims AS {_CLAIMS}"
    yield f"CREATE VIEW attempt_metrics AS {_ATTEMPT_METRICS}"
    yield f"CREATE VIEW notes AS {_NOTES}"
    columns = "o.split, o.name, o.arm, o.seed, o.endpoint, o.n, o.mean, o.arrays_sha256"
    yield f"CREATE VIEW scores AS {views.of_output('score', columns)}"
    yield f"CREATE VIEW trials AS {views.of_output('trial', _TRIAL_COLUMNS)}"
    columns = "s.arm, s.seed, o.name, o.in_folder, o.path, o.size, o.sha256"
    yield f"CREATE VIEW files AS {views.of_output('saved_file', columns)}"
    yield f"CREATE VIEW certified_risks AS {views.of_output('certified_risk', _RISK_COLUMNS)}"


def upgrade() -> None:
    apply.execute(["ALTER TABLE live_metric ADD COLUMN position BIGINT"])
    apply.execute(["ALTER TABLE lease ADD COLUMN reprieved BIGINT"])
    apply.create(new, definitions)
