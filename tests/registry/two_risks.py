"""A study that certifies two risks on 300 examples, of which 64 are rare."""

PROTOCOL = """
name = "risks"
data = { load = "risks.py:load" }

[[stage]]
name = "rank"
run = "risks.py:rank"

[[stage]]
name = "prove"
run = "risks.py:prove"
needs = ["rank"]
params = { counts = { harmed = { errors = [0, 3, 5, 30], missed = [0, 0, 1, 0] } } }

[stage.certifies]
split = "pool"
delta = 0.05
risks.errors = { alpha = 0.06 }
risks.missed = { alpha = 0.05, among = { label = 1 } }
"""

CODE = """
import numpy as np

def load(rare=64):
    label = (np.arange(300) < rare).astype(int)
    kind = np.array(["plain", "[bold]<b>"], dtype=object)[np.arange(300) % 2]
    return {"pool": {"x": np.arange(600.0).reshape(300, 2), "label": label, "kind": kind}}

def rank(job):
    job.policy("ranked", {"candidates": [{"cut": cut} for cut in (4, 3, 2, 1)], "fallback": {"cut": 5}})

def prove(job):
    job.certify("twice_safe", job.input("rank"), "ranked", **job.params["counts"])
"""


def write_risk_study(lab):
    lab.write("risks.py", CODE)
    lab.write("risks.toml", PROTOCOL)
    return "risks.toml"
