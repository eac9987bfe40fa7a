"""Makes the fixtures of release 2 with release 2's own code. It is kept to show what they hold.

It needs Python 3.11 with release 2's dependencies, Postgres, and a clone that has `COMMIT`:
`python tests/releases/2/make.py OUTPUT_DIRECTORY`. All that it imports from `tests` comes from that commit.
Every run gives other times and hashes, so its output must never replace the fixtures.
"""

import ast
import datetime
import importlib
import io
import json
import lzma
import os
import random
import re
import shutil
import string
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

COMMIT, VERSION = "a73f754", "0.2.0"
HERE = Path(__file__).resolve().parent
LAB = Path("/tmp/lab")  # A registry stores this path, so it is a neutral one.
SOURCE, INSTALLED, PROJECT = LAB / "source", LAB / "site-packages", LAB / "project"
SITECUSTOMIZE = 'import socket\n\nsocket.gethostname = lambda: "lab-host"\n'

ARMS, HIDDEN = "[residual,sd_decreasing]", "[16,14,12,10,8]"
TINY_OVERRIDES = {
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

# For each study: the arguments of `sealbook run`, its state in the fixtures, and whose source it runs.
STUDIES = {
    "amended": {"run": ["amended.toml"], "state": "opened", "source": "own"},
    "frozen": {"run": ["frozen.toml"], "state": "frozen", "source": "own"},
    "python_opened": {"run": ["python_opened.py"], "state": "opened", "source": "own"},
    "python_frozen": {"run": ["python_frozen.py"], "state": "frozen", "source": "own"},
    "texts_opened": {"run": ["texts_opened.toml"], "state": "opened", "source": "own"},
    "texts_frozen": {"run": ["texts_frozen.toml"], "state": "frozen", "source": "own"},
    "layerdrop-digits": {"run": ["layerdrop-digits"], "state": "frozen", "source": "installed"},
    "extended": {"run": ["extended.toml"], "state": "frozen", "source": "installed"},
    "unfinished": {"run": ["unfinished.toml"], "state": "unfinished", "source": "own"},
}

# These names occur in the manual or in built-in source, but only as members of other classes.
UNDOCUMENTED_MEMBERS = {
    "Chart": {"rows"},
    "Classifier": {"margin", "run"},
    "Section": {"charts"},
    "Series": {"rows"},
}


def install_and_restart(output_directory):
    """Install release 2 in `INSTALLED`, and run this file again with that directory first on the path."""
    LAB.mkdir()
    try:
        packed = subprocess.check_output(["git", "archive", COMMIT], cwd=HERE.parents[2])
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            tar.extractall(SOURCE, filter="data")
        pip = ["pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", *pip, "--target", INSTALLED, SOURCE], check=True)
        (INSTALLED / "sitecustomize.py").write_text(SITECUSTOMIZE)
        env = {name: value for name, value in os.environ.items() if not name.startswith("SEALBOOK_")}
        env |= {
            "PYTHONPATH": os.pathsep.join(map(str, [INSTALLED, SOURCE])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "SEALBOOK_CACHE": str(LAB / "cache"),
            "LOGNAME": "researcher",
        }
        command = [sys.executable, "-P", HERE / "make.py", "--installed", output_directory]
        subprocess.run(command, env=env, cwd=LAB, check=True)
    finally:
        shutil.rmtree(LAB)


def require_release_2():
    assert sys.version_info[:2] == (3, 11), sys.version
    for name in ("sealbook", "registry", "registry.migrations", "runners", "analyses"):
        assert Path(importlib.import_module(name).__file__).is_relative_to(INSTALLED), name
    assert create_lab("version").ok("--version").strip() == f"sealbook {VERSION}"


def create_lab(name, db=None):
    from tests.lab import Lab

    return Lab(LAB / name, db)


def run_command(lab, *arguments, exit_code=0):
    process = lab.spawn(*arguments)
    output, _ = process.communicate()
    assert process.returncode == exit_code, output


def write_file(name, content):
    (PROJECT / name).parent.mkdir(parents=True, exist_ok=True)
    (PROJECT / name).write_text(content, "utf-8")


def generate_table(region):
    """Return CSV text in which each patient has three rows, and each row is one day after the last."""
    rng, lines = random.Random(region), ["split,id,patient,day,a,b,y"]
    for split, row_count in {"train": 36, "validation": 24, "calibration": 60, "test": 90}.items():
        for index in range(row_count):
            a, b, noise = (rng.randint(-99, 99) for _ in range(3))
            day = datetime.date(2024, 1, 1) + datetime.timedelta(days=len(lines))
            identifiers = f"{region}-nº{len(lines)},{region}-{split}-{index // 3}"
            lines.append(f"{split},{identifiers},{day},{a},{b},{int(a + b + noise / 4 > 0)}")
    return "\n".join(lines) + "\n"


def generate_texts(seed):
    """Return a train and a test split, whose near-duplicates depend on the version of Unicode.

    Unicode 14 (Python 3.11) finds 9: the 2 in ASCII and the 7 with Kawi letters. Unicode 16 loses those 7 and
    gains the other 6, so no mixture of the two versions' tables gives 9. The last 6 test texts are unrelated
    to any train text, and have outlined letters, so that their digests depend on the version too.
    """
    rng, train, test = random.Random(seed), [], []

    def get_letters(first_code_point, count):
        return "".join(map(chr, range(first_code_point, first_code_point + count)))

    def generate_text(alphabet):
        return " ".join("".join(rng.choices(alphabet, k=5)) for _ in range(12))

    def add_pairs(count, alphabet, replacements, suffix=" again"):
        for _ in range(count):
            train.append(generate_text(alphabet))
            test.append(train[-1].translate(str.maketrans(replacements)) + suffix)

    latin, cyrillic, garay = string.ascii_lowercase, get_letters(0x430, 9), get_letters(0x10D70, 22)
    outlined = dict(zip(latin, get_letters(0x1CCD6, 26), strict=True))
    add_pairs(2, latin, {})
    add_pairs(1, latin, outlined, suffix="")  # NFKC; in Unicode 16 it is the same example
    add_pairs(1, cyrillic, dict(zip(cyrillic, get_letters(0x1E030, 9), strict=True)))  # NFKC
    add_pairs(3, "\u0264" * 8 + latin[:8], {"\u0264": "\ua7cb"})  # casefold
    add_pairs(1, garay, dict(zip(garay, get_letters(0x10D50, 22), strict=True)))  # casefold and \w
    add_pairs(7, latin, {" ": "\U00011f04 "})  # \w
    train += [generate_text(latin) for _ in range(9)]
    test += [generate_text(latin).translate(str.maketrans(outlined)) for _ in range(6)]
    return {"train": train, "test": test}


def write_project():
    files = tomllib.loads((HERE / "project.toml").read_text("utf-8"))
    python_template = files.pop("python_template.txt")
    for name, content in files.items():
        write_file(name, content)
    for region in ("north", "south", "east"):
        write_file(f"{region}.csv", generate_table(region))
    for study in ("texts_opened", "texts_frozen"):
        write_file(f"{study}.json", json.dumps(generate_texts(study), indent=1))
    for study in ("python_opened", "python_frozen"):
        write_file(f"{study}.py", python_template.replace("STUDY_NAME", study))
        rng = random.Random(study)
        for split in ("train", "test"):
            for index in range(6):
                x = rng.uniform(1, 3)
                write_file(f"points/{study}/{split}/{index}.txt", f"{x:.4f} {rng.gauss(2 * x, 0.2):.4f}\n")


def populate_registry(lab):
    shutil.copytree(PROJECT, lab.folder, dirs_exist_ok=True)
    run_command(lab, "budget", "set", "cloud", "--cap", 30, "--guard", 24, "--hourly", 2.257056)
    run_command(lab, "run", "amended.toml", "--budget", "cloud", "--open")
    parts = [(lab.folder / name).read_text() for name in ("amended.toml", "amendment.txt")]
    lab.write("amended.toml", "".join(parts))
    run_command(lab, "run", "amended.toml", "--open", "--amend", "a reviewer asked for the base rate")
    run_command(lab, "budget", "meter", "cloud", 4.07871)
    run_command(lab, "note", "amended", "The unstable arm diverges with every seed (größe → ∞).")
    (job_id,) = lab.column("SELECT job_id FROM jobs WHERE study = 'amended' AND stage = 'search'")
    run_command(lab, "note", job_id, "The last trial was pruned.")
    run_command(lab, "run", "frozen.toml", "--rehearse", "test=validation")

    run_command(lab, "run", "python_opened.py", "--open")
    run_command(lab, "run", "python_frozen.py")
    run_command(lab, "run", "texts_opened.toml", "--open")
    run_command(lab, "run", "texts_frozen.toml")

    overrides = [f"--set={key}={value}" for key, value in TINY_OVERRIDES.items()]
    run_command(lab, "run", "layerdrop-digits", *overrides)
    run_command(lab, "run", "extended.toml")
    assert not lab.sql("SELECT 1 FROM attempts WHERE study = 'extended'"), "it should share every job"
    record_failures(lab)


def record_failures(lab):
    """Leave a retried job, a failed one, and the lease and resume snapshot of a job whose run was killed."""
    from tests.lab import eventually

    default_env = lab.env
    lab.env = default_env | {"FAILURE": "raise"}
    run_command(lab, "run", "unfinished.toml", "--until", "flaky", exit_code=1)
    lab.env = default_env
    run_command(lab, "run", "unfinished.toml", "--until", "flaky", "--retry")
    run_command(lab, "run", "unfinished.toml", "--until", "broken", exit_code=1)
    lab.env = default_env | {"FAILURE": "hang", "SEALBOOK_LEASE": "8"}
    process = lab.spawn("run", "unfinished.toml", "--until", "killed")
    lab.env = default_env
    live_metrics = "SELECT 1 FROM metrics WHERE stage = 'killed' AND name = 'after_snapshot'"
    try:
        eventually(lambda: lab.sql(live_metrics))
    finally:
        process.kill()
        process.communicate()
    eventually(lambda: not lab.sql(live_metrics))  # The views change when the lease expires.
    assert len([path for path in (lab.store / "snapshots").rglob("*") if path.is_file()]) == 1


def list_views():
    return re.findall(r"^\| `(\w+)` \|", (SOURCE / "docs/sql.md").read_text(), re.MULTILINE)


def transpose_rows(rows):
    """Return the rows column by column, which compresses far better."""
    return {column: [row[column] for row in rows] for column in next(iter(rows), ())}


def record_views(lab):
    checks = lab.json("audit")
    assert all(check["ok"] and not check["skipped"] for check in checks), checks
    views = {view: transpose_rows(lab.sql(f"SELECT * FROM {view}")) for view in list_views()}
    assert all(views.values()), [view for view, columns in views.items() if not columns]
    return {"head": checks[0]["head"], "views": views}


def record_openings(lab):
    """Open each frozen study, and return its rows of the views `results` and `claims`."""
    recorded = {"opened": {}, "opened_claims": {}}
    for name, study in STUDIES.items():
        if study["state"] == "frozen":
            run_command(lab, "run", *study["run"], "--open")
            for key, view in (("opened", "results"), ("opened_claims", "claims")):
                rows = lab.sql(f"SELECT * FROM {view} WHERE study = :study", study=name)
                recorded[key][name] = transpose_rows(rows)
    return recorded


def dump_database(binaries, url):
    """Return plain SQL, without the lines that only psql or only one version of the server accepts."""
    options = ["--no-owner", "--no-privileges", "--rows-per-insert=500"]
    program = (binaries / "initdb").resolve().with_name("pg_dump")
    text = subprocess.check_output([program, *options, url], encoding="utf-8")
    return re.sub(r"^(\\(un)?restrict |SET transaction_timeout).*\n", "", text, flags=re.MULTILINE)


def read_manual():
    """Return the text of the users' pages. architecture.md describes private modules."""
    pages = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/**/*.md"))]
    return "\n".join(page.read_text() for page in pages if page.name != "architecture.md")


def walk_built_in_source():
    for file in [*SOURCE.glob("runners/**/*.py"), *SOURCE.glob("analyses/**/*.py")]:
        yield from ast.walk(ast.parse(file.read_text()))


def find_public_words(manual):
    """Return the identifiers in the manual's code, and the attributes that built-in source accesses."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    attributes = {node.attr for node in walk_built_in_source() if isinstance(node, ast.Attribute)}
    return set(re.findall(r"\w+", code)) | attributes | {"__enter__", "__exit__"}


def find_public_imports(manual, public_words):
    """Return the names by module that the manual shows, or that built-in source imports from Sealbook."""
    import registry

    lines = re.findall(r"^from (?:analyses|runners|sealbook)\b.* import .*", manual, re.MULTILINE)
    statements = [ast.parse(line).body[0] for line in lines] + [
        node
        for node in walk_built_in_source()
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("registry", "sealbook"))
    ]
    imports = {"sealbook": set(registry.__all__) & public_words}
    for statement in statements:
        for alias in statement.names:
            if (SOURCE / statement.module.replace(".", "/") / f"{alias.name}.py").exists():
                names = re.findall(rf"\b{alias.name}\.(\w+)\(", manual)
                imports.setdefault(f"{statement.module}.{alias.name}", set()).update(names)
            else:
                imports.setdefault(statement.module, set()).add(alias.name)
    # The manual says that `import registry` gives the same names.
    return imports | {"registry": imports["sealbook"]}


def describe_public_members(module, name, public_words):
    from tests.releases import surface

    description = surface.describe(getattr(importlib.import_module(module), name))
    if name in ("Classifier", "MaskTotals"):  # The manual constructs these only through a class method.
        description |= {"parameters": [], "fields": []}
    if "methods" in description:
        public_words = public_words - UNDOCUMENTED_MEMBERS.get(name, set())
        description["methods"] = {k: v for k, v in description["methods"].items() if k in public_words}
        description["attributes"] = [k for k in description["attributes"] if k in public_words]
        description["bases"] = [k for k in description["bases"] if k in {*public_words, "Exception", "tuple"}]
    return description


def list_protocol_keys():
    from registry.model import protocol

    sections = {
        "": protocol.Protocol,
        "data.": protocol.DataSpec,
        "stage.": protocol.Stage,
        "stage.certifies.": protocol.Certifies,
        "stage.certifies.risks.missed.": protocol.Risk,
        "claim.": protocol.Claim,
        "table.": protocol.ShownTable,
    }
    keys = [prefix + key for prefix, model in sections.items() for key in model.model_fields]
    return ["extends", "without", *keys]


def describe_public_surface():
    from tests.releases import surface

    lab, manual = create_lab("surface"), read_manual()
    public_words = find_public_words(manual)
    for name, content in surface.PROBE.items():
        lab.write(name, content)
    run_command(lab, "run", "probe.toml")
    with lab.client() as client:
        cursors = {view: client.execute(f"SELECT * FROM {view} LIMIT 0") for view in list_views()}
        views = {view: [column[0] for column in cursor.description] for view, cursor in cursors.items()}
    functions = ["explorer", "chart", "element", "number", "options", "table"]
    assert all(re.search(rf"`(sealbook\.)?{name}[(`]", manual) for name in functions)
    commands = {name: command for name, command in surface.commands().items() if name in manual}
    for command in commands.values():
        command["options"] = {flag: terms for flag, terms in command["options"].items() if flag in manual}
    return {
        "python": {
            module: {name: describe_public_members(module, name, public_words) for name in sorted(names)}
            for module, names in sorted(find_public_imports(manual, public_words).items())
        },
        "adapters": dict(re.findall(r"`from (sealbook\.\w+) import (\w+)`", manual)),
        "members": {
            row["name"]: [member for member in json.loads(row["spec"]) if member in public_words]
            for row in lab.sql(surface.PROBED)
        },
        "commands": commands,
        "protocol_keys": list_protocol_keys(),
        "views": views,
        "built_in": [row["study"] for row in lab.json("studies") if row["state"] == "built in"],
        "script_functions": functions,
    }


def pack_directory(directory, output_path):
    """Write one tar file for both registries, so that the files in both stores are compressed together."""

    def clear_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(output_path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for child in sorted(directory.iterdir()):
            tar.add(child, child.name, filter=clear_metadata)


def make_fixtures(output_directory):
    from tests.postgres import Postgres, find_binaries

    require_release_2()
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "surface.json").write_text(json.dumps(describe_public_surface(), indent=1) + "\n")
    write_project()
    staging, recorded = LAB / "staging", {"version": VERSION, "studies": STUDIES}
    with Postgres(binaries := find_binaries()) as server:
        labs = {"sqlite": create_lab("sqlite"), "postgres": create_lab("postgres", server.create())}
        for lab in labs.values():
            populate_registry(lab)
        run_command(labs["sqlite"], "export", "-o", output_directory / "archive.zip", "--with-data")
        with labs["sqlite"].client() as client:
            client.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for name, lab in labs.items():
            shutil.copytree(lab.folder / ".sealbook", staging / name)
        (staging / "dump.sql").write_text(dump_database(binaries, labs["postgres"].db), "utf-8")
        ignored = shutil.ignore_patterns(".sealbook", "__pycache__", "amendment.txt")
        shutil.copytree(labs["sqlite"].folder, staging / "project", ignore=ignored)
        pack_directory(staging, output_directory / "lab.tar.xz")

        labs["archive"] = create_lab("archive")
        shutil.copytree(staging / "project", labs["archive"].folder, dirs_exist_ok=True)
        run_command(labs["archive"], "import", output_directory / "archive.zip")
        # The fixtures are packed by now, so these openings do not change them.
        for name, lab in labs.items():
            recorded[name] = record_views(lab) | record_openings(lab)
    compressed = lzma.compress(json.dumps(recorded).encode(), preset=9)
    (output_directory / "recorded.json.xz").write_bytes(compressed)


if __name__ == "__main__":
    (make_fixtures if sys.argv[1] == "--installed" else install_and_restart)(Path(sys.argv[-1]).resolve())
