"""Makes the fixtures of release 1 with release 1's own code. It is kept to show what they hold.

From the root of a clone, with the `dev` extra and Postgres: `python -m tests.releases.1.make FOLDER`.
Every run gives other times and hashes, so what it writes must never replace the fixtures.
"""

import ast
import importlib
import io
import json
import lzma
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import time
import tomllib
from pathlib import Path

COMMIT, VERSION = "69f1cf7", "0.1.0"
HERE = Path(__file__).resolve().parent
CLONE = HERE.parents[2]
LAB = Path("/tmp/lab")  # A registry stores this path, so it is a neutral one.
SOURCE, INSTALLED = LAB / "source", LAB / "installed"

ARMS, HIDDEN = "[residual,sd_decreasing]", "[16,14,12,10,8]"
TINY = {
    **{f"{stage}.arm": ARMS for stage in ("tune", "rates", "train")},
    **{f"{stage}.arms": ARMS for stage in ("probe", "direction", "interpolation", "latency", "speed")},
    "mixture.arms": "sd_decreasing",
    "tune.rate": 0.03,
    "tune.hidden": HIDDEN,
    "tune.epochs": 2,
    "train.seed": 101,
    "train.hidden": HIDDEN,
    "train.epochs": 20,
    "probe.images": 8,
    "resilience.rounds": 20,
    "latency.passes": 1,
}

# What follows `sealbook run` to name each study, and the part that it plays in the tests.
STUDIES = {
    "amended": {"run": ["amended.toml"], "state": "opened", "source": "own"},
    "frozen": {"run": ["frozen.toml"], "state": "frozen", "source": "own"},
    "late": {"run": ["amended.toml", "--as", "late"], "state": "frozen", "source": "own"},
    "layerdrop-digits": {"run": ["layerdrop-digits"], "state": "frozen", "source": "installed"},
    "extended": {"run": ["extended.toml"], "state": "frozen", "source": "installed"},
    "unfinished": {"run": ["unfinished.toml"], "state": "unfinished", "source": "own"},
}


def install_and_restart(target):
    """Install release 1 in a folder, and run this file again with that folder first on the path."""
    LAB.mkdir()
    try:
        packed = subprocess.check_output(["git", "archive", COMMIT], cwd=CLONE)
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            tar.extractall(SOURCE, filter="data")
        pip = ["pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", *pip, "--target", INSTALLED, SOURCE], check=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith("SEALBOOK_")}
        env |= {
            "PYTHONPATH": os.pathsep.join(map(str, [INSTALLED, SOURCE, HERE.parent])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        subprocess.run([sys.executable, "-P", __file__, target], env=env, cwd=LAB, check=True)
    finally:
        shutil.rmtree(LAB)


def require_release_1():
    for name in ("registry", "registry.migrations", "runners", "analyses"):
        assert Path(importlib.import_module(name).__file__).is_relative_to(INSTALLED), name
    assert sealbook(new_lab("version"), "--version").strip() == f"sealbook {VERSION}"


def new_lab(name, db=None):
    from tests.lab import Lab

    return Lab(LAB / name, db)


def sealbook(lab, *args, code=0):
    process = lab.spawn(*args)
    output, _ = process.communicate()
    assert process.returncode == code, output
    return output


def write_project(folder):
    folder.mkdir()
    for name, content in tomllib.loads((HERE / "project.toml").read_text("utf-8")).items():
        (folder / name).write_text(content, "utf-8")
    for region in ("north", "south", "east"):
        draw, lines = random.Random(region), ["split,id,a,b,y"]
        for split, size in {"train": 30, "validation": 24, "calibration": 60, "test": 24}.items():
            for _ in range(size):
                a, b, noise = (draw.randint(-99, 99) for _ in range(3))
                lines.append(f"{split},{region}-nº{len(lines)},{a},{b},{int(a + b + noise / 4 > 0)}")
        (folder / f"{region}.csv").write_text("\n".join(lines) + "\n", "utf-8")


def live_through_release_1(lab):
    shutil.copytree(LAB / "project", lab.folder, dirs_exist_ok=True)
    terms = ["--cap", 30, "--guard", 24, "--hourly", 2.257056, "--allowance", 130]
    sealbook(lab, "budget", "set", "cloud", *terms)
    sealbook(lab, "budget", "meter", "cloud", 3.97)

    sealbook(lab, "run", "amended.toml", "--budget", "cloud", "--set", "train.epochs=7")
    sealbook(lab, "run", "amended.toml", "--set", "train.epochs=9", "--open")
    lab.write(
        "amended.toml", "".join((lab.folder / n).read_text() for n in ("amended.toml", "amendment.txt"))
    )
    sealbook(lab, "run", "amended.toml", "--open", "--amend", "a reviewer asked for the base rate")
    sealbook(lab, "budget", "meter", "cloud", 4.07871)
    # This one is frozen after its examples were opened, so its opening must find that they were.
    sealbook(lab, "run", "amended.toml", "--as", "late")
    sealbook(lab, "run", "frozen.toml", "--rehearse", "test=validation")

    sealbook(lab, "run", "layerdrop-digits", *(f"--set={key}={value}" for key, value in TINY.items()))
    sealbook(lab, "run", "extended.toml")
    assert not lab.sql("SELECT 1 FROM attempts WHERE study = 'extended'"), "it should share every job"
    suffer_mishaps(lab)


def suffer_mishaps(lab):
    """Leave a retried job, a failed one, and the lease and live metrics of a run that was killed."""
    from tests.lab import eventually

    usual = lab.env
    lab.env = usual | {"MISHAP": "fail"}
    sealbook(lab, "run", "unfinished.toml", "--until", "flaky", code=1)
    lab.env = usual
    sealbook(lab, "run", "unfinished.toml", "--until", "flaky", "--retry")
    sealbook(lab, "run", "unfinished.toml", "--until", "broken", code=1)
    lab.env = usual | {"MISHAP": "hang", "SEALBOOK_LEASE": "8"}
    process = lab.spawn("run", "unfinished.toml", "--until", "killed")
    lab.env = usual
    live = "SELECT 1 FROM metrics WHERE stage = 'killed'"
    try:
        eventually(lambda: lab.sql(live))
    finally:
        process.kill()
        process.communicate()
    time.sleep(12)  # The views change when the lease expires, so they are recorded afterwards.
    assert not lab.sql(live)


def view_names():
    return re.findall(r"^\| `(\w+)` \|", (SOURCE / "docs/sql.md").read_text(), re.MULTILINE)


def table(rows):
    """Rows column by column, which compresses far better."""
    return {column: [row[column] for row in rows] for column in rows[0]}


def record(lab):
    checks = lab.json("audit")
    assert all(check["ok"] for check in checks)
    views = {view: table(lab.sql(f"SELECT * FROM {view}")) for view in view_names()}
    return {"head": checks[0]["head"], "views": views}


def open_frozen_studies(lab):
    columns = "stage, name, labels, standing, estimate, low, high, n, missing, verdict, by_seed, primary_rank"
    results = {}
    for name, study in STUDIES.items():
        if study["state"] == "frozen":
            sealbook(lab, "run", *study["run"], "--open")
            results[name] = table(lab.sql(f"SELECT {columns} FROM results WHERE study = :s", s=name))
    return results


def dump(binaries, url):
    """Plain SQL, less the lines that only psql or only one version of the server understands."""
    options = ["--no-owner", "--no-privileges", "--rows-per-insert=500"]
    program = (binaries / "initdb").resolve().with_name("pg_dump")
    text = subprocess.check_output([program, *options, url], encoding="utf-8")
    return re.sub(r"^(\\(un)?restrict |SET transaction_timeout).*\n", "", text, flags=re.MULTILINE)


def promised_imports():
    """What the manual tells users to import, and what stored built-in source imports from `registry`."""
    import registry

    found = {"registry": set(registry.__all__)}
    pages = "\n".join(page.read_text() for page in [SOURCE / "README.md", *SOURCE.glob("docs/**/*.md")])
    lines = re.findall(r"^from (?:analyses|runners|registry)\b.* import .*", pages, re.MULTILINE)
    statements = [ast.parse(line).body[0] for line in lines]
    for file in [*SOURCE.glob("runners/**/*.py"), *SOURCE.glob("analyses/**/*.py")]:
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        statements += [node for node in nodes if (node.module or "").partition(".")[0] == "registry"]
    for statement in statements:
        for alias in statement.names:
            namespace = {}
            exec(f"from {statement.module} import {alias.name} as imported", namespace)
            if isinstance(imported := namespace["imported"], type(sys)):
                found.setdefault(imported.__name__, set()).update(imported.__all__)
            else:
                found.setdefault(statement.module, set()).add(alias.name)
    # The manual reads these from the values that the functions above return.
    found["analyses.layerdrop.random_drop"].add("Expected")
    found["runners.earlyexit.classifier"].add("Answer")
    return found


def protocol_keys():
    from registry.study import protocol

    sections = {
        "": protocol.Protocol,
        "data.": protocol.DataSpec,
        "stage.": protocol.Stage,
        "stage.certifies.": protocol.Certifies,
        "table.": protocol.ShownTable,
    }
    return ["extends", "without", *(at + key for at, model in sections.items() for key in model.model_fields)]


def public_surface():
    import surface

    lab = new_lab("surface")
    for name, content in surface.PROBE.items():
        lab.write(name, content)
    sealbook(lab, "run", "probe.toml")
    with lab.client() as client:
        cursors = {view: client.execute(f"SELECT * FROM {view} LIMIT 0") for view in view_names()}
        views = {view: [column[0] for column in cursor.description] for view, cursor in cursors.items()}
    functions = ["explorer", "chart", "element", "number", "options", "table"]
    manual = (SOURCE / "docs/reports.md").read_text()
    assert all(re.search(rf"`(sealbook\.)?{name}[(`]", manual) for name in functions)
    return {
        "python": {
            module: {n: surface.describe(getattr(importlib.import_module(module), n)) for n in sorted(names)}
            for module, names in sorted(promised_imports().items())
        },
        "members": {row["name"]: json.loads(row["spec"]) for row in lab.sql(surface.PROBED)},
        "commands": surface.commands(),
        "protocol_keys": protocol_keys(),
        "views": views,
        "built_in": [row["study"] for row in lab.json("studies") if row["state"] == "built in"],
        "script_functions": functions,
    }


def pack(target, folder):
    """One archive for both registries, so that the files which their stores share take room only once."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(target, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for child in sorted(folder.iterdir()):
            tar.add(child, child.name, filter=anonymous)


def make(target):
    from tests.postgres import Postgres, find_binaries

    require_release_1()
    target.mkdir(parents=True, exist_ok=True)
    (target / "surface.json").write_text(json.dumps(public_surface(), indent=1) + "\n")
    write_project(LAB / "project")
    kept, recorded = LAB / "kept", {"version": VERSION, "studies": STUDIES}
    with Postgres(binaries := find_binaries()) as server:
        labs = {"sqlite": new_lab("sqlite"), "postgres": new_lab("postgres", server.create())}
        for lab in labs.values():
            live_through_release_1(lab)
        sealbook(labs["sqlite"], "export", "-o", target / "archive.zip", "--with-data")
        with labs["sqlite"].client() as client:
            client.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for name, lab in labs.items():
            shutil.copytree(lab.folder / ".sealbook", kept / name)
        (kept / "dump.sql").write_text(dump(binaries, labs["postgres"].db), "utf-8")
        unwanted = shutil.ignore_patterns(".sealbook", "__pycache__", "amendment.txt")
        shutil.copytree(labs["sqlite"].folder, kept / "project", ignore=unwanted)
        pack(target / "lab.tar.xz", kept)

        labs["archive"] = new_lab("archive")
        shutil.copytree(kept / "project", labs["archive"].folder, dirs_exist_ok=True)
        sealbook(labs["archive"], "import", target / "archive.zip")
        # The fixtures are packed by now, so these openings are of copies.
        for name, lab in labs.items():
            recorded[name] = record(lab) | {"opened": open_frozen_studies(lab)}
    (target / "recorded.json.xz").write_bytes(lzma.compress(json.dumps(recorded).encode(), preset=9))


if __name__ == "__main__":
    (make if __spec__ is None else install_and_restart)(Path(sys.argv[1]).resolve())
