"""The query behind the public view of an output table. Released revisions use it, so it must not change."""


def of_output(table: str, columns: str) -> str:
    """The rows `o` of each job `s` that a study may show, with these columns after the usual ones."""
    return f"""
        SELECT s.study, s.version, s.stage, s.job_id, {columns}
        FROM study_job s CROSS JOIN {table} o WHERE o.job_id = s.job_id AND s.shown = 1"""
