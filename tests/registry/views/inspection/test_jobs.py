"""The details of a job contain everything that its study version may show, and nothing else."""

import dataclasses
import hashlib

import pytest

from registry import CheckError, InputError, SealedError
from registry.studies import lookup
from registry.views.jobs import list_job_versions, load_job_detail, open_stored_file
from tests.registry import projects, toy


def test_the_details_of_a_finished_job_match_the_sql_views(sweep):
    job_id = sweep.find_sweep_job_id("sweep", "train", arm="high", seed=2)
    job = load_job_detail(sweep.registry, sweep.find_sweep_version("sweep"), job_id)

    def query_view(columns, view):
        rows = sweep.lab.sql(f"SELECT {columns} FROM {view} WHERE study = 'sweep' AND job_id = :j", j=job_id)
        return sorted(tuple(row.values()) for row in rows)

    def get_field_values(items, columns):
        return sorted(tuple(getattr(item, name) for name in columns.split(", ")) for item in items)

    assert (job.stage, job.function, job.status, job.is_shown) == ("train", "train.py:train", "done", True)
    assert job.params == {"arm": "high", "seed": 2, "optim": {"lr": 0.2, "decay": 0}}
    for items, columns, view in [
        (
            job.attempts,
            "attempt_id, status, host, device, hardware, started_at, seconds, packages",
            "attempts",
        ),
        (job.files.items, "name, path, size, sha256, in_folder", "files"),
        (job.checkpoints.items, "endpoint, arm, seed, epoch, sha256", "checkpoints"),
        (job.artifacts.items, "name, sha256", "artifacts"),
        (job.policies.items, "name, spec", "policies"),
        (job.results.items, "result_id, name, estimate, standing", "results"),
        (job.reads.items, "path, sha256, how", "reads"),
    ]:
        assert get_field_values(items, columns) == query_view(columns, view) != [], view
    assert {file.path: file.is_kept for file in job.reads.items} == {"conf.yaml": True, "table.dat": False}
    assert job.source == {
        "train.py": hashlib.sha256((sweep.lab.directory / "train.py").read_bytes()).hexdigest()
    }
    (train,) = sweep.lab.column("SELECT sha256 FROM splits WHERE study = 'sweep' AND split = 'train'")
    assert job.splits == {"train": train}
    assert [(adjacent_job.stage, adjacent_job.status) for adjacent_job in job.needed_by.items] == [
        ("evaluate", "done")
    ]


def test_an_opened_job_has_its_scores_and_results_but_not_the_claims(sweep):
    job = load_job_detail(
        sweep.registry, sweep.find_sweep_version("sweep"), sweep.find_sweep_job_id("sweep", "evaluate")
    )
    assert (job.held_out, job.is_shown, list(job.splits)) == (True, True, ["test"])
    assert [(row.name, row.standing) for row in job.results.items] == [("accuracy", "confirmatory")]
    assert [row.n for row in job.scores.items] == [60] * 4
    assert [adjacent_job.params["arm"] for adjacent_job in job.needs.items] == ["low", "low", "high", "high"]


def test_lists_are_bounded_and_a_directory_does_not_displace_other_files(sweep):
    study = sweep.find_sweep_version("sweep")
    files = load_job_detail(
        sweep.registry, study, sweep.find_sweep_job_id("sweep", "train", arm="low", seed=1), limit=4
    ).files
    assert [file.path for file in files.items] == ["0.txt", "1.txt", "summary.txt", "weights.bin"]
    assert (files.total, files.more) == (7, 3)
    needs = load_job_detail(
        sweep.registry, study, sweep.find_sweep_job_id("sweep", "evaluate"), limit=3
    ).needs
    assert (len(needs.items), needs.total) == (3, 4)


def test_a_sealed_study_shows_only_the_definition_of_a_job_that_another_has_run(sweep):
    twin, job_id = sweep.find_sweep_version("twin"), sweep.find_sweep_job_id("twin", "evaluate")
    assert job_id == sweep.find_sweep_job_id("sweep", "evaluate")
    job = load_job_detail(sweep.registry, twin, job_id)
    assert (job.is_shown, job.status, job.reason, job.needs.total) == (False, "pending", None, 4)
    optional = [f for f in dataclasses.fields(job) if f.default_factory is not dataclasses.MISSING]
    assert [getattr(job, f.name) for f in optional] == [f.default_factory() for f in optional]
    dependents = load_job_detail(sweep.registry, twin, job.needs.items[0].job_id).needed_by.items
    assert [(adjacent_job.status, adjacent_job.rehearsal) for adjacent_job in dependents] == [
        ("pending", False),
        ("done", True),
    ]
    with pytest.raises(SealedError, match="twin has not been opened"):
        open_stored_file(sweep.registry, twin, job_id, "report.txt", "report.txt")


def test_the_versions_of_a_job_are_ranked_by_whether_they_may_show_it(sweep):
    def list_study_names(job_id):
        return [
            named.study for named in sweep.registry.db.read_with_retry(lambda c: list_job_versions(c, job_id))
        ]

    assert list_study_names(sweep.find_sweep_job_id("sweep", "evaluate")) == ["sweep", "twin"]
    assert list_study_names(sweep.find_sweep_job_id("sweep@1", "evaluate")) == ["sweep@1"]
    assert list_study_names(999) == list_study_names(10**30) == []


def test_a_later_study_that_opened_a_job_comes_before_the_sealed_one(lab, inline_jobs):
    projects.write_project(lab).ok("run", "p.toml")
    lab.ok("run", "p.toml", "--as", "bold", "--open")
    with lab.open_registry() as registry, registry.db.read() as connection:
        assert [[named.study for named in list_job_versions(connection, job)] for job in (1, 2)] == [
            ["p", "bold"],
            ["bold", "p"],
        ]


@pytest.mark.parametrize("job_id", [1, 999, 10**30])
def test_a_job_that_the_version_lacks_is_an_error(sweep, job_id):
    with pytest.raises(InputError, match=f"sweep has no job {job_id}"):
        load_job_detail(sweep.registry, sweep.find_sweep_version("sweep"), job_id)


def test_a_stored_file_is_streamed(sweep):
    job_arguments = (
        sweep.registry,
        sweep.find_sweep_version("twin"),
        sweep.find_sweep_job_id("twin", "train", arm="low", seed=1),
    )
    size, digest, chunks = open_stored_file(*job_arguments, "pages", "3.txt")
    assert (size, digest, b"".join(chunks)) == (7, hashlib.sha256(b"page 3\n").hexdigest(), b"page 3\n")
    for path in ("9.txt", "../3.txt", "3\0.txt"):
        with pytest.raises(InputError):
            open_stored_file(*job_arguments, "pages", path)


def test_a_file_that_the_store_has_lost_is_an_error_before_any_chunk(lab, inline_jobs):
    lab.ok("run", toy.write_one_stage(lab, 'job.file("a", b"text")'))
    (digest,) = lab.column("SELECT sha256 FROM files")
    with lab.open_registry() as registry:
        study = registry.db.read_with_retry(lambda connection: lookup.resolve_version(connection, "one"))
        (lab.store / digest[:2] / digest).unlink()
        with pytest.raises(CheckError, match="is missing"):
            open_stored_file(registry, study, 1, "a", "a")


def test_a_failed_attempt_shows_the_files_it_read_unless_it_had_seen_held_out_data(lab, inline_jobs):
    lab.write("cut.txt", "1")
    crash = 'open("cut.txt")\nraise ValueError("sec" + "ret")'
    projects.write_project(lab, evaluate=projects.READ_TEST + crash)
    assert lab.call("run", "p.toml", "--rehearse", "test=validation").code == 1
    assert lab.call("run", "p.toml", "--open", "--as", "opened").code == 1
    with lab.open_registry() as registry:
        rehearsal, real = (
            load_job_detail(
                registry,
                registry.db.read_with_retry(lambda c, row=row: lookup.resolve_version(c, row["study"])),
                row["job_id"],
            )
            for row in lab.sql("SELECT * FROM jobs WHERE status = 'failed' ORDER BY held_out")
        )
    assert [file.path for file in rehearsal.reads.items] == ["cut.txt"]
    assert "secret" in rehearsal.attempts[0].reason
    assert real.reads.total == 0
    assert "ValueError" in real.reason
    assert "secret" not in repr(real)
