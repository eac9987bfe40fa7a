"""Which command runs each test, and in what order.

`make test` leaves out the extended tests: those in `EXTENDED_PATHS`, those with the marker `extended`, and
those that only repeat on Postgres what they do on SQLite. `make test-all` runs them afterwards.

`make quick` also leaves out the slow tests: those that need Postgres or a browser, those in `SLOW_PATHS` or
`SLOW_TESTS`, and those with the marker `slow`.
"""

# Slow by nature: the simulated GPU and Triton's interpreter, the benchmarks' smoke tests, and the examples,
# which train with other frameworks.
EXTENDED_PATHS = (
    "tests/runners/depth/engines/test_kernels.py",
    "tests/runners/depth/engines/test_memory.py",
    "tests/runners/depth/engines/test_self_test.py",
    "tests/runners/test_faulty_kernels.py",
    "tests/runners/test_on_fake_cuda.py",
    "tests/benchmarks/",
    "tests/test_examples.py",
    "tests/test_image_folder_example.py",
)
EXTENDED_FIXTURES = {"demo"}  # the README's study at its declared size, in which the manual's commands run
# SQL, triggers or locks differ between the databases in these, and in tests marked `backend_specific`.
BACKEND_SPECIFIC_PATHS = (
    "tests/registry/cli/test_commands.py",
    "tests/registry/db/",
    "tests/registry/execution/",
    "tests/registry/hosts/",
    "tests/registry/job/",
    "tests/registry/seal/test_write_lock.py",
    "tests/registry/maintenance/",
    "tests/registry/export/archive/",
    "tests/registry/views/test_curves.py",
    "tests/registry/views/test_runs.py",
    "tests/registry/views/test_sealed_tables.py",
    "tests/releases/",
    "tests/test_manual.py",
)

# Files and directories whose tests mostly train networks, run a study several times, or wait for other
# processes. The slowest come first. Page tests come well after the studies that they render, so that no
# worker waits for another to finish a shared study.
SLOW_PATHS = [
    "tests/test_manual.py",
    "tests/runners/test_on_fake_cuda.py",
    "tests/registry/audit/test_tampering.py",
    "tests/runners/depth/engines/test_kernels.py",
    "tests/runners/test_faulty_kernels.py",
    "tests/benchmarks/test_gpu_check.py",
    "tests/registry/hosts/",
    "tests/releases/",
    "tests/runners/layerdrop/test_study.py",
    "tests/runners/layerdrop/test_further_results.py",
    "tests/runners/earlyexit/test_study.py",
    "tests/runners/halfdrop/test_study.py",
    "tests/registry/execution/",
    "tests/registry/maintenance/repair/",
    "tests/registry/maintenance/rerun/",
    "tests/registry/web/test_screens.py",
    "tests/registry/web/test_workspace.py",
    "tests/registry/web/test_saved_charts.py",
    "tests/registry/web/test_live.py",
    "tests/registry/web/test_seal.py",
    "tests/analyses/pages/",
    "tests/registry/claims/",
    "tests/registry/maintenance/gc/",
    "tests/registry/studies/test_state_machine.py",
    "tests/registry/attempts/test_reads.py",
    "tests/registry/seal/caveats/test_attempt_caveats.py",
    "tests/registry/seal/caveats/test_standing.py",
    "tests/registry/seal/test_rollbacks.py",
    "tests/registry/registration/test_versions.py",
    "tests/registry/seal/test_other_study_damage.py",
    "tests/registry/seal/caveats/test_history.py",
    "tests/registry/studies/test_releases.py",
    "tests/registry/seal/test_write_lock.py",
    "tests/registry/job/test_children.py",
    "tests/registry/job/test_long_jobs.py",
    "tests/registry/job/test_resuming.py",
    "tests/registry/job/test_files.py",
    "tests/registry/redaction/test_routes.py",
    "tests/registry/redaction/test_exports.py",
    "tests/registry/redaction/test_drafts.py",
    "tests/registry/job/outputs/test_named_risks.py",
    "tests/test_installation.py",
    "tests/registry/splits/test_split_files.py",
    "tests/registry/registration/test_user_errors.py",
    "tests/registry/splits/test_loaders.py",
    "tests/registry/seal/test_opening.py",
    "tests/registry/job/test_large_data.py",
    "tests/registry/job/outputs/test_certificates.py",
    "tests/registry/export/archive/",
    "tests/registry/views/inspection/",
    "tests/registry/report/",
    "tests/registry/views/test_claims.py",
    "tests/registry/views/test_notices.py",
    "tests/registry/views/test_sealed_tables.py",
    "tests/runners/earlyexit/test_execution.py",
    "tests/runners/depth/training/test_jobs.py",
    "tests/registry/export/test_mirror.py",
    "tests/registry/formats/test_table_libraries.py",
    "tests/registry/formats/test_tensors.py",
]
SLOW_TESTS = {  # in files that are quick
    "test_a_new_study_runs_as_it_is",
    "test_looking_never_imports_torch_or_the_studies",
}
SLOW_FIXTURES = {"postgres", "browser"}


def get_slow_path_index(item):
    """Return the index of the first path in `SLOW_PATHS` that matches `item`, or else the list's length."""
    indices = (index for index, path in enumerate(SLOW_PATHS) if item.nodeid.startswith(path))
    return next(indices, len(SLOW_PATHS))


def is_extended(item):
    is_backend_specific = item.get_closest_marker("backend_specific") or item.nodeid.startswith(
        BACKEND_SPECIFIC_PATHS
    )
    is_marked = item.get_closest_marker("extended") or item.nodeid.startswith(EXTENDED_PATHS)
    is_marked = is_marked or not EXTENDED_FIXTURES.isdisjoint(item.fixturenames)
    return bool(is_marked or (_is_on_postgres(item) and not is_backend_specific))


def is_slow(item):
    is_listed = get_slow_path_index(item) < len(SLOW_PATHS) or item.originalname in SLOW_TESTS
    needs_service = _is_on_postgres(item) or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
    return is_listed or needs_service or is_extended(item)


def _is_on_postgres(item):
    return hasattr(item, "callspec") and item.callspec.params.get("new_lab") == "postgres"
