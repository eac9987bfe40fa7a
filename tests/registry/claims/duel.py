"""A study of two arms, whose scores a test can compute for itself."""

import textwrap

import numpy as np

SIZES = {"train": 20, "validation": 60, "test": 240}
SEEDS = [1, 2, 3]

PROTOCOL = """
name = "duel"
{top}

[data]
load = "data.py:load"
held_out = ["test"]
{data}

[[stage]]
name = "evaluate"
run = "evaluate.py:evaluate"
grid = {{ arm = ["forest", "tree"], seed = {seeds} }}
opens = ["test"]
"""
DATA = f"""
    import numpy as np

    def load():
        splits, first = {{}}, 0
        for name, size in {SIZES}.items():
            rows = np.arange(first, first := first + size)
            splits[name] = {{"row": rows, "y": rows % 2, "ward": rows // 4, "site": rows // 80}}
        return splits
    """
EVALUATE = """
import numpy as np
from tests.registry.claims.duel import marks

def evaluate(job):
    test, arm, seed = job.split("test"), job.params.get("arm"), job.params.get("seed")
    mark = marks(arm, seed, len(test["y"]))
"""
RECORD_SCORES = 'job.scores("test", {"mark": mark})'
DEFAULT_CLAIM = {"name": "wins", "score": "mark", "arm": "forest", "versus": "tree", "expect": "higher"}


def marks(arm, seed, size=SIZES["test"]):
    """Return normally distributed scores, with a mean of 0.5 for the arm "forest" and 0 for any other."""
    return np.random.default_rng([seed or 0, arm == "forest"]).normal(0.5 * (arm == "forest"), 1, size)


def build_score_matrix(arm, seeds=SEEDS):
    return np.array([marks(arm, seed) for seed in seeds])


def format_claim(**overrides):
    """Return the TOML of a claim that "forest" beats "tree", updated by `overrides`. None omits a key."""
    lines = [f"{key} = {value!r}" for key, value in (DEFAULT_CLAIM | overrides).items() if value is not None]
    return "\n[[claim]]\n" + "\n".join(lines) + "\n"


def write_study(lab, *claims, body=RECORD_SCORES, top="", data="", seeds=SEEDS):
    lab.write("data.py", DATA)
    lab.write("evaluate.py", EVALUATE + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n")
    lab.write(
        "duel.toml", PROTOCOL.format(top=top, data=data, seeds=seeds) + "".join(claims or [format_claim()])
    )
    return lab


def open_and_read_verdicts(lab, *claims, **settings):
    write_study(lab, *claims, **settings).ok("run", "duel.toml", "--open")
    return read_verdicts(lab)


def read_verdicts(lab, study="duel"):
    """Assert that the audit passes, and return the rows of the view `claims` by claim name."""
    lab.ok("audit")
    return {row["name"]: row for row in lab.sql("SELECT * FROM claims WHERE study = :s", s=study)}
