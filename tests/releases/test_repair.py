def test_an_earlier_releases_jobs_are_reproduced_and_its_deleted_files_are_repaired(release, labs):
    """The built-in studies are left out, since their sums depend on the processor."""
    lab = labs.create_copy(release)
    head = lab.json("audit", "amended")[0]["head"]
    (job_id,) = lab.column("SELECT job_id FROM jobs WHERE study = 'amended' AND stage = 'evaluate'")
    assert "Identical" in lab.ok("reproduce", job_id)

    with lab.client() as client:
        split_query = (
            "SELECT {} FROM split WHERE version_id IN (SELECT id FROM study_version WHERE study = 'amended')"
        )
        queries = [split_query.format("sha256"), split_query.format("digests_sha256")]
        queries.append("SELECT sha256 FROM source_file WHERE path = 'evaluate.py'")
        queries.append(f"SELECT arrays_sha256 FROM mask_outcome WHERE job_id = {job_id}")
        deleted = {digest for query in queries for (digest,) in client.execute(query)}
    for digest in deleted:
        (lab.store / digest[:2] / digest).unlink()
    restored = lab.json("repair", "--rerun")
    assert {row["sha256"] for row in restored} == deleted
    assert {row["holds"] for row in restored} == {"data", "digests", "source", "arrays"}
    assert lab.json("audit", "amended")[0]["head"] == head
