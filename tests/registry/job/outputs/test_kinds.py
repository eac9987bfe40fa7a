"""The output kinds agree with the schema, the views and the duplicate-key checks."""

import pytest

from registry.db import schema
from registry.job import kinds
from tests.registry import toy

OUTCOME_ARGUMENTS = "labels=[1], predictions=[1]"
MASK_ARGUMENTS = "labels=[1], predictions=[[1]]"
DUPLICATE_KEY_CASES = {
    kinds.ARTIFACT: ('job.save("a", {"x": [1]})', "artifact with name a."),
    kinds.FILE: ('job.file("a", b"x")', "file with name a."),
    kinds.CHECKPOINT: ('job.checkpoint("end", {"x": [1]}, seed=2)', "checkpoint with seed 2, endpoint end."),
    kinds.MASK_OUTCOME: (
        f'job.mask_outcomes("train", masks=[3], {MASK_ARGUMENTS})',
        "split train, scope branches, mask 3.",
    ),
    kinds.POLICY: ('job.policy("p", 1, arm="a")', "policy with name p, arm a."),
    kinds.POLICY_OUTCOME: (
        f'job.policy_outcome("p", "train", {OUTCOME_ARGUMENTS})',
        "outcome with name p, split train.",
    ),
    kinds.TIMING: ('job.timing("t", [1, 2])', "timing with name t"),
    kinds.SCORE: (
        'job.scores("train", {"s": np.ones(60)}, seed=1)',
        "score with name s, split train, seed 1.",
    ),
    kinds.RESULT: ('job.result("r", {1: 1}, {"k": 1})', 'result with name r, labels {"k":1}.'),
}


def test_every_output_table_has_one_kind_that_names_only_columns_of_that_table():
    assert sorted(kind.table.name for kind in kinds.ALL) == sorted(
        table.name for table in schema.OUTPUT_TABLES
    )
    for kind in kinds.ALL:
        assert {*kind.key, *kind.json, *(kind.examples or {}).values()} <= set(kind.table.columns.keys())


def test_every_kind_has_its_view_and_the_help_lists_it(any_lab):
    help_text = any_lab.ok("sql", "--help")
    with any_lab.open_registry():
        for view in kinds.BY_VIEW:
            assert any_lab.sql(f"SELECT study, version, stage, job_id FROM {view}") == []
            assert view in help_text


@pytest.mark.parametrize("kind", [kind for kind in kinds.ALL if kind.key], ids=lambda kind: kind.noun)
def test_a_second_row_with_the_same_key_is_refused(lab, inline_jobs, kind):
    call, expected_message = DUPLICATE_KEY_CASES[kind]
    result = lab.call("run", toy.write_one_stage(lab, f"{call}\n{call}", "timed = true", data=True))
    assert (result.code, expected_message in result.err) == (2, True), result.err


def test_a_mask_that_one_call_lists_twice_is_refused(lab, inline_jobs):
    body = 'job.mask_outcomes("train", masks=[3, 3], labels=[1], predictions=[[1], [1]])'
    assert "already recorded" in lab.call("run", toy.write_one_stage(lab, body, data=True)).err


def test_a_rehearsal_may_record_both_a_held_out_split_and_its_substitute(lab, inline_jobs):
    body = f'for split in ("validation", "test"): job.policy_outcome("p", split, {OUTCOME_ARGUMENTS})'
    lab.ok(
        "run", toy.write_one_stage(lab, body, 'opens = ["test"]', data=True), "--rehearse", "test=validation"
    )
    assert lab.column("SELECT split FROM policy_outcomes") == ["validation"] * 2
