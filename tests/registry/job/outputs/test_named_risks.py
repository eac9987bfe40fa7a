"""Certificates of several risks, from the protocol to the audit."""

import html
import json

import pytest

from tests.lab import Lab
from tests.registry import toy, two_risks
from tests.registry.audit.test_tampering import list_failed_checks, rewrite_ledger, tamper_with_table
from tests.registry.inline import run_jobs_inline

RISKS_QUERY = "SELECT risk, loss, among, alpha, delta, n, passed_alone, choice, harmed FROM certified_risks"
HARMED = "harmed = { errors = [0, 3, 5, 30], missed = [0, 0, 1, 0] }"


@pytest.fixture
def lab(lab, inline_jobs):
    two_risks.write_risk_study(lab)
    return lab


@pytest.fixture(scope="module")
def completed_lab(new_lab, tmp_path_factory):
    lab = new_lab(tmp_path_factory.mktemp("risks"))
    with run_jobs_inline():
        lab.ok("run", two_risks.write_risk_study(lab))
    return lab


def normalize_whitespace(text):
    return " ".join(text.split())


def read_certified_risks(lab):
    return [tuple(row.values()) for row in lab.sql(f"{RISKS_QUERY} WHERE study = 'risks' ORDER BY risk")]


def read_policy_spec(lab):
    return json.loads(lab.column("SELECT spec FROM policies WHERE study = 'risks' AND stage = 'prove'")[0])


def test_the_sequence_ends_where_any_risk_fails(completed_lab):
    # With 64 examples, no miss has p = 0.95 ** 64 = 0.0375, and one has 0.164. Of 300, one would have passed.
    assert read_policy_spec(completed_lab)["cut"] == 3
    assert read_certified_risks(completed_lab) == [
        ("errors", "harm", "{}", 0.06, 0.05, 300, 3, 1, 3),
        ("missed", "harm", '{"label":1}', 0.05, 0.05, 64, 2, 1, 0),
    ]


def test_the_certificate_summary_row_has_the_weakest_guarantee(completed_lab):
    rows = completed_lab.sql("SELECT loss, alpha, n, passed, choice FROM certificates")
    assert rows == [{"loss": "several", "alpha": 0.06, "n": 64, "passed": 2, "choice": 1}]


def test_the_terminal_shows_each_risk(completed_lab):
    output = normalize_whitespace(completed_lab.ok("results", "risks"))
    assert "twice_safe errors all 6% 5% 3 of 300 twice_safe missed label = 1 5% 5% 0 of 64" in output


def test_the_report_states_each_guarantee(completed_lab, tmp_path):
    completed_lab.ok("report", "risks", "-o", tmp_path / "page.html")
    assert (
        'With probability at least 95%, in the population that split "pool" was drawn from: errors (harm) is '
        "at most 6% over all examples (n = 300); and missed (harm) is at most 5% over examples with "
        "label = 1 (n = 64)."
    ) in html.unescape((tmp_path / "page.html").read_text())


def test_a_variant_that_changes_one_tolerance_keeps_the_other_terms(lab):
    stage = '[[stage]]\nname = "prove"\ncertifies.risks.missed.alpha = 0.1'
    lab.write("variant.toml", f'extends = "risks.toml"\nname = "risks"\n{stage}')
    lab.ok("run", "variant.toml")
    assert [row[2:6] for row in read_certified_risks(lab)] == [
        ("{}", 0.06, 0.05, 300),
        ('{"label":1}', 0.1, 0.05, 64),
    ]


def test_a_single_loss_certificate_keeps_its_stored_format(lab):
    toy.write_study(lab, certified=True).ok("run", "toy.toml")
    assert read_certified_risks(lab) == lab.sql("SELECT * FROM certified_risks") == []
    with lab.client() as client:
        (context,) = client.execute("SELECT context FROM job WHERE context LIKE '%certifies%'").fetchone()
    declared = {"split": "fresh", "alpha": 0.05, "delta": 0.05, "loss": "harm", "measured_by": ["measure"]}
    assert json.loads(context)["certifies"] == declared
    (spec,) = lab.column("SELECT spec FROM policies WHERE name = 'safe'")
    assert " ".join(json.loads(spec)["certificate"]) == (
        "alpha choice costs delta fallback harmed loss n order passed split"
    )


def test_a_class_that_is_too_small_is_reported_by_plan_and_certifies_nothing(lab):
    lab.edit("risks.py", "rare=64", "rare=58")  # 0.95 ** 58 is 0.051
    reason = (
        'for risk "missed", 58 examples with label = 1 cannot certify alpha 0.05 at delta 0.05; 59 would do'
    )
    assert reason in normalize_whitespace(lab.ok("plan", "risks.toml"))
    lab.ok("run", "risks.toml")
    assert read_policy_spec(lab)["cut"] == 5
    assert [row[-2:] for row in read_certified_risks(lab)] == [(None, None)] * 2
    output = normalize_whitespace(lab.ok("results", "risks"))
    assert f"fell back: {reason}" in output and "Certified risks" not in output
    lab.ok("report", "risks", "-o", "page.html")
    page = (lab.directory / "page.html").read_text()
    assert "No candidate was certified" in page and "With probability" not in page
    (lab.directory / "risks.toml").unlink()  # the class is now counted in the stored split
    assert reason in normalize_whitespace(lab.ok("plan", "risks"))


def test_every_risk_that_rejects_the_first_candidate_is_reported(lab):
    lab.edit("risks.toml", HARMED, "harmed = { errors = [20, 0, 0, 0], missed = [1, 0, 0, 0] }")
    output = normalize_whitespace(lab.ok("run", "risks.toml"))
    assert 'for risk "errors", the first candidate got 20 of 300 wrong' in output
    # 0.95 ** n + 0.05 * n * 0.95 ** (n - 1) falls below 0.05 at 93.
    assert 'for risk "missed", the first candidate got 1 of 64 wrong; 93 examples with label = 1' in output


def test_the_loss_is_set_per_risk_and_a_class_may_be_text(lab):
    lab.edit("risks.toml", "alpha = 0.06", 'alpha = 0.06, loss = "net"')
    lab.edit(
        "risks.toml", "among = { label = 1 }", 'loss = "error", among = { label = 0, kind = "[bold]<b>" }'
    )
    extra_counts = "repaired = { errors = [0, 0, 0, 40] }, answered = { missed = [118, 100, 93, 70] }"
    lab.edit("risks.toml", HARMED, f"{HARMED}, {extra_counts}")
    output = normalize_whitespace(lab.ok("run", "risks.toml"))
    assert read_policy_spec(lab)["cut"] == 1
    assert read_policy_spec(lab)["certificate"]["risks"]["missed"]["n"] == (300 - 64) / 2
    assert "30 - 40 of 300" in output and "0 of 70 answered" in output and '"[bold]<b>"' in output
    assert list_failed_checks(lab) == []


def test_the_set_option_overrides_each_term(lab):
    changes = ["risks.missed.alpha=0.1", "risks.errors.among.label=0", "delta=0.1"]
    lab.ok("run", "risks.toml", *(f"--set=prove.{change}" for change in changes))
    assert [row[2:6] for row in read_certified_risks(lab)] == [
        ('{"label":0}', 0.06, 0.1, 236),
        ('{"label":1}', 0.1, 0.1, 64),
    ]
    assert read_policy_spec(lab)["cut"] == 2


@pytest.mark.parametrize(
    "name", ["alpha", "missed.alpha", "risks.mised.alpha", "certifies.risks.missed.alpha"]
)
def test_a_tolerance_set_under_the_wrong_key_is_refused(lab, name):
    lab.edit("risks.py", "def prove(job):", 'def prove(job):\n    "alpha"')
    result = lab.call("plan", "risks.toml", "--set", f"prove.{name}=0.01")
    assert (result.code, "or prove.risks.missed.alpha." in normalize_whitespace(result.err)) == (2, True), (
        result.text
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("delta = 0.05", "delta = 0.05\nalpha = 0.1", 'has its own "alpha"'),
        ("delta = 0.05", 'delta = 0.05\nloss = "harm"', 'has its own "loss"'),
        ("delta = 0.05", "delta = 0.05\namong = { label = 1 }", '"among" belongs to one of "risks"'),
        ("risks.errors = { alpha = 0.06 }\nrisks.missed", "#", '"alpha" is missing'),
        ("risks.errors = { alpha = 0.06 }\nrisks.missed", "risks = {}\n#", "name at least one"),
        ("risks.errors = { alpha = 0.06 }\nrisks.missed", "risks = [{ alpha = 0.1 }]\n#", "a table by name"),
        ("risks.errors", 'risks."a.b"', "not a usable name"),
        ("alpha = 0.06", "alpha = 6", "risks.errors.alpha: should be less than 1"),
        ("among", "amng", 'Did you mean "among"?'),
        ("label = 1", "label = [1]", "one number or text"),
        ("label = 1", "lable = 1", 'has no column "lable". Did you mean "label"?'),
        ("label = 1", 'label = "1"', 'has numbers in "label"'),
        ("label = 1", "kind = 1", 'has text in "kind"'),
        ("label = 1", "x = 1", "one number or text for each example"),
    ],
)
def test_bad_terms_are_refused_before_anything_runs(lab, old, new, expected):
    lab.edit("risks.toml", old, new)
    result = lab.call("plan", "risks.toml")
    assert (result.code, expected in normalize_whitespace(result.err)) == (2, True), result.text


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (HARMED, "harmed = [0, 0, 0, 0]", 'harmed={"errors": [...], "missed": [...]}'),
        (", missed = [0, 0, 1, 0]", "", 'of risk "missed" needs the counts harmed'),
        ("missed = [", "mised = [", 'Did you mean "missed"?'),
        ("[0, 0, 1, 0]", "0", "a count for each candidate"),
        ("[0, 0, 1, 0]", "[0, 0, 1]", "each of the 4 candidates"),
        ("[0, 0, 1, 0]", "[0, 0, 1, 65]", "than the 64 with label = 1"),
        ("[0, 0, 1, 0]", "[0, 0, 1, 0.5]", "whole counts"),
        (HARMED, f"{HARMED}, repaired = {{ errors = [0, 0, 0, 0] }}", "does not use repaired"),
    ],
)
def test_counts_that_do_not_fit_the_risks_are_refused(lab, old, new, expected):
    lab.edit("risks.toml", old, new)
    result = lab.call("run", "risks.toml")
    assert (result.code, expected in normalize_whitespace(result.err)) == (2, True), result.text
    assert lab.sql("SELECT * FROM certificates") == []


def test_a_study_in_python_takes_the_same_terms(lab, completed_lab):
    study = """
        import sealbook

        study = sealbook.Study("risks")
        study.data(load)
        study.stage(rank)
        counts = {"harmed": {"errors": [0, 3, 5, 30], "missed": [0, 0, 1, 0]}}
        risks = {"missed": {"alpha": 0.05, "among": {"label": np.int64(1)}}, "errors": {"alpha": 0.06}}
        terms = {"split": "pool", "delta": 0.05, "risks": risks}
        study.stage(prove, needs=rank, params={"counts": counts}, certifies=terms)
        """
    lab.write("study.py", two_risks.CODE + study.replace("\n        ", "\n"))
    lab.ok("run", "study.py")
    assert read_policy_spec(lab) == read_policy_spec(completed_lab)


def build_policy_update(old, new):
    return "policy", f"UPDATE policy SET spec = replace(spec, '{old}', '{new}')"


def build_risk_update(change):
    return "certified_risk", f"UPDATE certified_risk SET {change} WHERE risk = 'missed'"


def find_failed_checks(lab, *changes):
    if not changes:
        rewrite_ledger(lab)
        return {row["check"] for row in list_failed_checks(lab)}
    with tamper_with_table(lab, *changes[0]):
        return find_failed_checks(lab, *changes[1:])


FORGERIES = {
    "the first risk's counts": [build_policy_update("[0,3,5,30]", "[0,30,5,30]")],
    "the second risk's counts": [build_policy_update("[0,0,1,0]", "[0,1,1,0]")],
    "a count in its row": [build_risk_update("harmed = 1")],
    "a tolerance in its row": [build_risk_update("alpha = 0.01")],
    "a row that is gone": [("certified_risk", "DELETE FROM certified_risk WHERE risk = 'missed'")],
    "a row of no certificate": [("certificate", "DELETE FROM certificate")],
    "the summary": [("certificate", "UPDATE certificate SET alpha = 0.05")],
    # Each of these leaves the policy and the rows agreeing with each other, and with the same choice.
    "a tolerance everywhere": [
        build_policy_update('"alpha":0.05', '"alpha":0.046'),
        build_risk_update("alpha = 0.046"),
    ],
    "a class everywhere": [
        build_policy_update('"label":1', '"label":0'),
        build_risk_update("""among = '{"label":0}'"""),
    ],
    "a class's size everywhere": [
        build_policy_update('"n":64', '"n":80'),
        build_risk_update("n = 80"),
        ("certificate", "UPDATE certificate SET n = 80"),
    ],
}


@pytest.mark.parametrize("changes", FORGERIES.values(), ids=FORGERIES)
def test_the_audit_rechecks_each_risk_even_under_a_rewritten_ledger(completed_lab, changes):
    failed = find_failed_checks(completed_lab, *changes)
    assert find_failed_checks(completed_lab) == set()
    assert "Certificates" in failed and not {"Ledger", "Rows"} & failed


@pytest.mark.parametrize("with_data", [True, False])
def test_an_archive_includes_the_risks_and_the_audit_reports_skipped_counts(
    completed_lab, tmp_path, with_data
):
    completed_lab.ok("export", "-o", tmp_path / "paper.zip", *["--with-data"] * with_data)
    other_lab = Lab(tmp_path / "other")
    other_lab.ok("import", tmp_path / "paper.zip")
    assert read_certified_risks(other_lab) == read_certified_risks(completed_lab)
    (check,) = (row for row in other_lab.json("audit") if row["check"] == "Certificates")
    assert (check["ok"], check["checked"], bool(check["skipped"])) == (True, 3, not with_data)
