"""The tables as revision 0001 makes them."""

from registry.migrations.tables import NewTables

new = NewTables()
event = new.plain(
    "event", "id:i kind:t subject:t happened_at:t digests:t previous:t sha256:t", key=("id",), rowid=False
)
new.scientific("origin", "registry_id:t")
new.scientific(
    "study_version",
    "id:i study:t number:i question:t protocol:t protocol_sha256:t loader_sha256:t facts:t fingerprint:t "
    "amendment:t? git_commit:t? git_dirty:i?",
    "id",
    "study number",
)
new.scientific("registration", "study:t recalled:t")
new.scientific("primary_name", "version_id:i name:t", "version_id name")
new.scientific(
    "split",
    "version_id:i name:t held_out:i n:i sha256:t digests_sha256:t identity_columns:t",
    "version_id name",
)
new.scientific("source_file", "source_sha256:t path:t sha256:t", "source_sha256 path")
new.scientific(
    "job",
    "id:i job_key:t function:t params:t source_sha256:t context:t arm:t? seed:i? sealed:i",
    "id",
    "job_key",
)
new.scientific("job_input", "job_id:i stage:t input_id:i", job="job_id")
new.scientific(
    "member", "version_id:i stage:t job_id:i rehearsed:i", version="version_id job_id", job="job_id"
)
new.scientific("rehearsal", "version_id:i stand_ins:t", version="version_id")
new.scientific("manifest", "version_id:i sha256:t content:t", "version_id")
new.scientific("opening", "version_id:i split:t", "version_id split")
new.scientific("clearance", "job_id:i version_id:i opened_version_id:i reasons:t?", "job_id version_id")
new.scientific("budget", "name:t cap:i guard:i hourly:i allowance:r")
new.scientific("meter", "budget:t total:i", budget="budget event")
new.scientific("reservation", "budget:t micros:i total:i timeout:r?", budget="budget event")
new.scientific(
    "attempt", "id:i job_id:i version_id:i stage:t host:t device:t hardware:t", "id", job="job_id id"
)
new.scientific(
    "ending",
    "attempt_id:i finished_job_id:i? status:t reason:t? exit_code:i seconds:r? engine:t? packages:t?",
    "attempt_id",
    "finished_job_id",
)

_STATE = "arm:t? seed:i? endpoint:t?"
_POINT = "name:t step:i? value:r? kind:t"
_OUTCOME = (
    f"{_STATE} split:t stands_for:t? n:i coverage:r accuracy:r? ce:r? harmed:i? repaired:i? reference:t? "
    "arrays_sha256:t"
)
_MASK = "scope:t mask:i bits:t macs:i?"

new.output("metric", _POINT, by="job_id name")
new.output("saved", "name:t sha256:t")
new.output("checkpoint", f"{_STATE} epoch:i? sha256:t")
new.output("mask_outcome", f"{_OUTCOME} {_MASK}")
new.output("class_outcome", f"{_OUTCOME} {_MASK} label:i")
new.output("policy", f"name:t {_STATE} spec:t")
new.output("policy_outcome", f"name:t {_OUTCOME} cost:r")
new.output(
    "certificate",
    f"name:t {_STATE} split:t loss:t alpha:r delta:r n:i candidates:i passed:i choice:i? note:t?",
)
new.output("timing", f"name:t {_STATE} labels:t pass_index:i seconds:r items:i hardware:t")
new.output(
    "result",
    "id:i name:t labels:t by_seed:t estimate:r? low:r? high:r? n:i missing:i predicted:t? note:t?",
    "id",
)
new.output("reading", "input_id:i? kind:t name:t")

new.plain("setting", "name:t value:t", key=("name",))
new.plain(
    "lease",
    "attempt_id:i job_id:i expires_at:r machine:t pid:i device:t timed:i progress:r?",
    key=("attempt_id",),
)
new.plain("live_metric", f"attempt_id:i {_POINT}", attempt="attempt_id")
