"""A fast study that writes to every table, and a helper that writes one-stage studies."""

import textwrap

PROTOCOL = """
name = "toy"
question = "Does the wide arm win?"
primary = ["gain"]

[data]
load = "data.py:load"
held_out = ["test"]

[[stage]]
name = "train"
run = "train.py:train"
grid = { arm = ["narrow", "wide"], seed = [1, 2] }
params = { epochs = 3 }
timeout = 180

[[stage]]
name = "choose"
run = "choose.py:choose"
needs = ["train"]
timeout = 180

[[stage]]
name = "evaluate"
run = "evaluate.py:evaluate"
needs = ["train", "choose"]
opens = ["test"]
timeout = 180

[[stage]]
name = "summary"
run = "summary.py:summary"
needs = ["evaluate"]
timeout = 180
"""

FILES = {
    "data.py": """
        import numpy as np

        def load(draw=0):
            x = np.random.default_rng(draw).integers(0, 200, (460, 4)).astype("uint8")
            y = (x[:, 0] > 99).astype("int64")
            rows = {"train": slice(0, 60), "validation": slice(60, 100), "test": slice(100, 160)}
            rows["fresh"] = slice(160, 460)
            splits = {name: {"x": x[part], "y": y[part]} for name, part in rows.items()}
            return splits
        """,
    "model.py": """
        def predict(weights, split):
            return (split["x"][:, 0] > weights["cut"]).astype(int)
        """,
    "train.py": """
        import numpy as np
        from model import predict

        def train(job):
            validation = job.split("validation")
            weights = {"cut": np.array(99 + job.params["seed"] * (4 if job.params["arm"] == "wide" else 20))}
            for epoch in range(job.params["epochs"]):
                job.log({"loss": 1 / (epoch + 1)}, step=epoch)
            job.log({"accuracy": np.mean(predict(weights, validation) == validation["y"])})
            job.checkpoint("final", weights, epoch=job.params["epochs"])
            job.save("notes", {"text": [job.params["arm"]]})
        """,
    "choose.py": """
        def choose(job):
            runs = job.inputs("train")
            scores = {(r.params["arm"], r.params["seed"]): r.history("accuracy")[0].value for r in runs}
            job.policy("best", {"arm": max(scores, key=scores.get)[0]})
            job.result("validation_accuracy", {seed: scores["wide", seed] for seed in (1, 2)})
        """,
    "evaluate.py": """
        import numpy as np
        from model import predict
        from registry import Reference

        def evaluate(job):
            test = job.split("test")
            best = job.input("choose").policies["best"]["arm"]
            for run in job.inputs("train"):
                full, state = predict(run.weights("final"), test), {k: run.params[k] for k in ("arm", "seed")}
                shared = dict(labels=test["y"], reference=Reference("full", full), endpoint="final", **state)
                both = np.stack([np.zeros_like(full), full])
                job.mask_outcomes("test", masks=[0, 15], predictions=both, ce=both / 2, macs=[1, 9], **shared)
                if run.params["arm"] == best:
                    job.policy_outcome("best", "test", predictions=full, cost=0.5, ce=full / 2, **shared)
        """,
    "summary.py": """
        from registry import paired

        def summary(job):
            rows = [row for row in job.input("evaluate").rows("mask_outcomes") if row["split"] == "test"]
            by_arm = {
                arm: {row["seed"]: row["accuracy"] for row in rows if row["arm"] == arm and row["mask"] == 15}
                for arm in ("narrow", "wide")
            }
            gain = paired(by_arm["wide"], by_arm["narrow"])
            job.result("gain", gain, predicted="positive", note="a fraction")
            job.result("accuracy", by_arm["wide"], labels={"arm": "wide"})
        """,
}

CERTIFIED_STAGES = """
[[stage]]
name = "order"
run = "certified.py:order"
needs = ["train"]
timeout = 180

[[stage]]
name = "measure"
run = "certified.py:measure"
needs = ["order"]
timed = true
timeout = 180

[[stage]]
name = "certify"
run = "certified.py:certify"
needs = ["order", "measure"]
params = { harmed = [0, 3, 30, 0] }
certifies = { split = "fresh", alpha = 0.05, delta = 0.05, measured_by = ["measure"] }
timeout = 180
"""

CERTIFIED = """
    def order(job):
        masks = [{"mask": m} for m in (14, 12, 8, 0)]
        job.policy("candidates", {"candidates": masks, "fallback": {"mask": 15}})

    def measure(job):
        job.timing("pass", [0.25, 0.5], items=len(job.split("fresh")["y"]))

    def certify(job):
        job.certify("safe", job.input("order"), "candidates", harmed=job.params["harmed"])
    """

FOLLOW_UP = """
[[stage]]
name = "follow_up"
run = "follow_up.py:follow_up"
needs = ["evaluate"]
timeout = 180
"""

_DETERMINISTIC_COLUMNS = {
    "metrics": "stage, arm, seed, name, step, value, kind",
    "checkpoints": "arm, seed, endpoint, epoch, sha256",
    "mask_outcomes": "arm, seed, split, mask, n, accuracy, ce, harmed, repaired, arrays_sha256",
    "class_outcomes": "arm, seed, split, mask, label, n, accuracy",
    "policies": "name, spec",
    "policy_outcomes": "name, arm, seed, accuracy, cost",
    "results": "name, labels, estimate, low, high, n, standing, reasons",
    "jobs": "stage, params, status, job_key",
    "openings": "split",
}


def write_study(lab, *, certified=False):
    lab.write("toy.toml", PROTOCOL + CERTIFIED_STAGES * certified)
    for name, content in (FILES | {"certified.py": CERTIFIED}).items():
        lab.write(name, content)
    return lab


def add_follow_up(lab):
    lab.write("follow_up.py", 'def follow_up(job):\n    job.result("afterthought", {1: 1.0})\n')
    lab.write("toy.toml", (lab.directory / "toy.toml").read_text() + FOLLOW_UP)


def write_one_stage(lab, body, settings="", *, name="one", data=False, more=""):
    """Write a study whose stage "work" runs `body` with `job`, and return its protocol's file name.

    With `data`, it has the toy's splits. `settings` and `more` are TOML that follows the stage's keys.
    """
    section = '[data]\nload = "data.py:load"\nheld_out = ["test"]\n' * data
    lab.write("data.py", FILES["data.py"])
    header = "import os, pathlib, time\nimport numpy as np\nimport registry\n\ndef work(job):\n"
    lab.write(f"{name}.py", header + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n")
    stage = f'[[stage]]\nname = "work"\nrun = "{name}.py:work"\n{settings}\n{textwrap.dedent(more)}'
    return lab.write(f"{name}.toml", f'name = "{name}"\n{section}\n{stage}').name


def get_standings(lab, study="toy"):
    rows = lab.sql("SELECT name, standing, reasons FROM results WHERE study = :s", s=study)
    return {row["name"]: (row["standing"], row["reasons"]) for row in rows}


def read_deterministic_rows(lab):
    """Return each output view's sorted rows, without the columns that vary: IDs, hosts and times."""
    return {
        view: sorted(lab.sql(f"SELECT {columns} FROM {view}"), key=repr)
        for view, columns in _DETERMINISTIC_COLUMNS.items()
    }
