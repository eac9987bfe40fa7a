"""A small sweep with a best, a diverged and a failed job, and with markup in its user text."""

from itertools import groupby

from tests.registry import toy
from tests.registry.inline import run_jobs_inline

MARKUP = "<img src=x onerror=console.log(1)> [red]$$x$$"
SCRIPTED_SVG = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>window.ran = 1</script></svg>'
)
STEPS = 20
BEST, DIVERGED, FAILED = 8, 13, 14  # job IDs

PROTOCOL = f"""
name = "sweep"
question = "{MARKUP}"
data = {{ load = "data.py:load", held_out = ["test"] }}

[[claim]]
name = "mostly_right"
says = "It is right {MARKUP}"
score = "correct"
expect = "higher"
margin = 0.2

[[stage]]
name = "train"
run = "train.py:train"
grid.lr = [0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 10.0]
grid.kind = ["{MARKUP}", "plain"]
params = {{ epochs = {STEPS} }}
timeout = 60

[[stage]]
name = "evaluate"
run = "evaluate.py:evaluate"
opens = ["test"]
timeout = 60
"""

TRAIN = f"""
    import io, math
    from PIL import Image

    def train(job):
        lr, is_plain = job.params["lr"], job.params["kind"] == "plain"
        floor = abs(math.log10(lr) + 2.1) / 10 + (not is_plain) / 100
        for step in range(job.params["epochs"]):
            loss = 2.0**step if lr > 1 else floor + 1 / (step + 1)
            job.log({{"train/loss": loss / 2, "val/loss": loss, "val/acc": 1 / (1 + loss)}}, step=step)
            if lr > 1 and is_plain and step == 4:
                job.log({{"train/loss": math.nan}}, step=5)
                raise RuntimeError({MARKUP!r})
        Image.new("RGB", (12, 8), "red").save(picture := io.BytesIO(), "png")
        job.file("picture.png", picture.getvalue())
        job.file("drawing.svg", {SCRIPTED_SVG!r}.encode())
        job.file("page.html", b"<script>window.ran = 1</script>")
    """

EVALUATE = """
    def evaluate(job):
        job.scores("test", {"correct": job.split("test")["y"] == 1}, seed=1)
    """


def write_sweep(lab):
    lab.write("sweep.toml", PROTOCOL)
    for name, content in {
        "data.py": toy.FILES["data.py"],
        "train.py": TRAIN,
        "evaluate.py": EVALUATE,
    }.items():
        lab.write(name, content)
    return lab


def run_sweep(lab):
    with run_jobs_inline():
        assert write_sweep(lab).call("run", "sweep.toml").code == 1
    return lab


def query_last_values(lab, name):
    """Return the last value of the metric `name` by finished job ID, lowest first, using plain SQL."""
    rows = lab.sql(
        "SELECT job_id, value FROM metrics m WHERE study = 'sweep' AND name = :name AND step = ("
        "SELECT max(step) FROM metrics o WHERE o.job_id = m.job_id AND o.name = m.name) ORDER BY value",
        name=name,
    )
    return {row["job_id"]: row["value"] for row in rows}


def query_curves(lab, name):
    """Return the values of the metric `name` by job ID, in step order, including those of the failed job."""
    rows = lab.sql(
        "SELECT job_id, step, value FROM metrics WHERE study = 'sweep' AND name = :name UNION ALL "
        "SELECT job_id, step, value FROM attempt_metrics WHERE study = 'sweep' AND name = :name "
        "ORDER BY 1, 2",
        name=name,
    )
    return {
        job_id: [row["value"] for row in job_rows]
        for job_id, job_rows in groupby(rows, lambda row: row["job_id"])
    }
