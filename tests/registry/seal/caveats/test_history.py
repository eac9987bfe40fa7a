"""The history of held-out examples, as the lifecycle computes it and `sealbook overlap` lists it."""

import contextlib
import textwrap
from unittest import mock

import pytest

from registry.db.studies.versions import get_version_splits
from registry.formats import arrays, example_digests_v1, example_digests_v2
from registry.seal import opening
from registry.seal.caveats.split_history import build_split_history, compute_legacy_split_history
from registry.splits.overlap import comparison, near_duplicates
from registry.splits.overlap.comparison import create_split_comparer
from registry.studies import versions
from tests.lab import Lab
from tests.registry import toy
from tests.releases.fixtures import RELEASES

pytestmark = pytest.mark.usefixtures("inline_jobs")

LOADER = """
import numpy as np

def load():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 3)), rng.integers(0, 2, 100)
    train, test = {{"x": x[:80], "y": y[:80]}}, {{"x": x[80:], "y": y[80:]}}
{}
    return {{"train": train, "test": test}}
"""
SENTENCES = """
texts = [" ".join(f"word{k}" for k in row) for row in rng.integers(0, 5000, (100, 15))]
train, test = {"text": texts[:80]}, {"text": texts[80:]}
"""
NEAR_DUPLICATES = SENTENCES + 'test["text"][2:4] = [texts[9] + " SECRET", texts[5]]'


def write_loader_study(lab, change="", keys="", name="one"):
    file = toy.write_one_stage(
        lab, 'job.result("n", {1: len(job.split("test"))})', 'opens = ["test"]', name=name, data=True
    )
    lab.edit(file, "[data]", f'primary = ["n"]\n[data]\n{keys}')
    lab.write("data.py", LOADER.format(textwrap.indent(textwrap.dedent(change), "    ")))
    return file


def run_study(lab, change="", keys="", name="one", *, should_open=False):
    lab.ok("run", write_loader_study(lab, change, keys, name), *["--open"] * should_open)
    return read_test_history(lab, name)


def read_test_history(lab, study="one", before=None):
    with lab.open_registry() as registry, registry.db.read() as connection:
        return build_split_history(
            connection,
            create_split_comparer(registry.store),
            versions.load_current_version(connection, study),
            "test",
            before,
        )


def list_overlaps(lab, study="one"):
    return [(row["position"], row["why"], row["other_position"]) for row in lab.json("overlap", study)]


def get_result_standing(lab, study="one"):
    return toy.get_standings(lab, study)["n"][0]


def patch_release_1_digests():
    def build_format_1_digests(split, _):
        return contextlib.nullcontext(arrays.build_array_file(example_digests_v1.compute_cell_digests(split)))

    return mock.patch.object(example_digests_v2, "build_digest_file", build_format_1_digests)


def test_one_odd_id_does_not_hide_a_test_split_inside_train(lab):
    ids = """
        train["id"] = [str(1000 + i) for i in range(79)] + ["A17"]
        test["id"] = train["id"][:20]
        """
    assert run_study(lab, ids, 'identity = ["id"]', should_open=True).in_development == 20
    assert get_result_standing(lab) == "exploratory"


def test_per_split_row_numbers_do_not_hide_a_test_split_inside_train(lab):
    loader_code = """
        test = {"x": x[60:80], "y": y[60:80], "row": np.arange(20)}
        train["row"] = np.arange(80)
        """
    assert run_study(lab, loader_code).in_development == 20
    assert list_overlaps(lab) == [(i, "same example", 60 + i) for i in range(20)]


@pytest.mark.parametrize(
    ("column", "transformation"),
    [
        ("1_700_000_000 + 1001 * np.arange(20)", 'test["extra"] = test["extra"].astype("float32")'),
        ("np.arange(20)", 'test = {k: v[::-1] for k, v in test.items()} | {"extra": np.arange(20)}'),
    ],
    ids=["Unix times as float32", "row numbers made anew"],
)
def test_an_opened_split_is_recognised_with_one_column_recast_or_renumbered(lab, column, transformation):
    run_study(lab, f'test["extra"] = {column}', should_open=True)
    run_study(lab, f'test["extra"] = {column}\n{transformation}', name="two", should_open=True)
    assert (get_result_standing(lab), get_result_standing(lab, "two")) == ("confirmatory", "exploratory")


@pytest.mark.parametrize("dtype", ["int64", "str"])
def test_large_ids_that_differ_do_not_overlap(lab, dtype):
    ids = f"""
        ids = (1_800_000_000_000_000_000 + rng.permutation(100)).astype("{dtype}")
        train["id"], test["id"] = ids[:80], ids[80:]
        """
    run_study(lab, ids, 'identity = ["id"]', should_open=True)
    assert get_result_standing(lab) == "confirmatory"
    assert 'Split "test", 20 examples: no overlap.' in lab.ok("overlap", "one")


@pytest.mark.parametrize(("keys", "match_count"), [("", 2), ('exact = ["text"]', 0)])
def test_case_and_spacing_matter_only_in_an_exact_column(lab, keys, match_count):
    copies = SENTENCES + 'test["text"][:2] = [texts[0].upper(), texts[1] + " "]'
    split_history = run_study(lab, copies, keys, should_open=True)
    assert (split_history.in_development, split_history.near_duplicates) == (match_count, 2 - match_count)
    assert get_result_standing(lab) == ("exploratory" if match_count else "confirmatory")


def test_groups_in_both_a_held_out_and_a_development_split_are_a_reason(lab):
    patients = """
        train = {"x": rng.normal(size=(106, 3)), "patient": [f"P{i // 2}" for i in range(106)]}
        test = {"x": rng.normal(size=(122, 3)), "patient": [f"p{i % 61}" for i in range(122)]}
        """
    run_study(lab, patients, 'group = "patient"', should_open=True)
    reason = '53 of 61 held-out groups by "patient" also in a development split'
    assert toy.get_standings(lab, "one")["n"] == ("exploratory", reason)
    assert list_overlaps(lab) == [(i, "same group", 2 * (i % 61)) for i in range(122) if i % 61 < 53]
    run_study(lab, patients.replace('f"p{', 'f"q{'), 'group = "patient"', "two")
    assert list_overlaps(lab, "two") == []


@pytest.mark.parametrize(
    "times",
    [
        "1_800_000_000_000_000_000 + t",
        "t / 7",
        "(t + 950).astype(str)",
        '(np.datetime64("2023-12-01") + t.astype("m8[D]")).astype(str)',
        '(np.datetime64("2020-01") + t.astype("m8[M]")).astype(str)',
        "[f\"2024-03-01T{12 - i % 2}:{k // 60:02}:{k % 60:02}{['Z', '-01:00'][i % 2]}\""
        " for i, k in enumerate(t)]",
    ],
    ids=["nanoseconds", "real", "numerals", "dates", "months", "zones"],
)
def test_examples_that_are_not_later_than_all_development_ones_are_a_reason(lab, times):
    loader_code = f"""
        t = np.arange(100)
        t[[83, 86]] = 79, 4
        t = {times}
        train["t"], test["t"] = t[:80], t[80:]
        """
    run_study(lab, loader_code, 'time = "t"', should_open=True)
    reason = '2 held-out examples not later than all development examples by "t"'
    assert toy.get_standings(lab, "one")["n"] == ("exploratory", reason)
    assert list_overlaps(lab) == [(3, "too early", 79), (6, "too early", 79)]


@pytest.mark.parametrize(
    ("keys", "columns", "message"),
    [
        ('group = "cc"', "x[:80, 0], x[80:, 0]", 'lacks the data.group column "cc". Did you mean "c"?'),
        ('time = "cc"', "x[:80, 0], x[80:, 0]", 'lacks the data.time column "cc". Did you mean "c"?'),
        ('exact = ["cc"]', "x[:80, 0], x[80:, 0]", 'no column of any split. Did you mean "c"?'),
        ('group = "c"', "x[:80], x[80:]", "one value per example"),
        ('group = "c"', '["a"] * 80, ["b"] * 19 + [" "]', "no group at position 19"),
        ('time = "c"', "y[:80], [np.nan] * 20", "no time at position 0"),
        (
            'time = "c"',
            '["2024-01-01"] * 80, ["2024-02-01"] * 19 + ["SECRET"]',
            "not a valid time, at position 19",
        ),
        ('time = "c"', 'y[:80], ["2024-02-01"] * 20', 'it has numbers (split "train") and times'),
        ('time = "c"', '["2024-01-01"] * 80, ["2024-02-01T00:00Z"] * 20', 'times with a zone (split "test")'),
    ],
)
def test_an_unusable_column_is_refused_by_name_and_position(lab, keys, columns, message):
    result = lab.call("run", write_loader_study(lab, f'train["c"], test["c"] = {columns}', keys))
    assert result.code == 2
    assert message in result.err
    assert "SECRET" not in result.text


def test_near_duplicates_are_listed_without_their_text_and_nothing_is_opened(lab):
    split_history = run_study(lab, NEAR_DUPLICATES)
    assert (split_history.near_duplicates, split_history.in_development) == (1, 1)
    assert lab.ok("overlap", "one", "--format", "csv").splitlines() == [
        "split,position,why,other_study,other_split,other_position",
        "test,2,near-duplicate,one,train,9",
        "test,3,same example,one,train,5",
    ]
    output = lab.call("overlap", "one").text
    assert "same example 1, near-duplicate 1" in output
    assert "SECRET" not in output and "word" not in output
    assert lab.sql("SELECT * FROM openings") == []


def test_a_split_name_is_not_markup_and_a_long_list_is_truncated_only_in_the_table(lab):
    file = write_loader_study(lab)
    lab.write(
        "data.py", 'def load():\n    return {"[red]train": {"n": range(300)}, "test": {"n": range(250)}}'
    )
    lab.ok("run", file)
    output = lab.ok("overlap", "one")
    assert output.count("[red]train") == 200
    assert "the first of 250 rows" in output
    assert len(list_overlaps(lab)) == 250


def test_too_much_text_is_searched_only_on_request(lab, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_CHARACTERS", 1000)
    assert run_study(lab, NEAR_DUPLICATES).near_duplicates == 0
    assert 'Column "text" has too much text' in lab.ok("overlap", "one")
    assert "near-duplicate 1" in lab.ok("overlap", "one", "--all-text")


def test_the_history_before_an_event_ignores_later_events(any_lab):
    run_study(any_lab, name="first", should_open=True)
    earlier_history = run_study(any_lab)
    (event,) = any_lab.column("SELECT max(event_id) + 1 FROM events")
    run_study(any_lab, name="later", should_open=True)
    run_study(any_lab, "train, test = test, train", name="swapped")
    current_history = read_test_history(any_lab)
    assert read_test_history(any_lab, before=event) == earlier_history
    assert (len(earlier_history.openings), earlier_history.in_development, earlier_history.frozen_alike) == (
        1,
        0,
        ("first",),
    )
    assert (len(current_history.openings), current_history.in_development, current_history.frozen_alike) == (
        2,
        20,
        ("first", "later"),
    )
    assert current_history.before_freeze == set(earlier_history.openings)
    assert {row["other_study"] for row in any_lab.json("overlap", "one")} == {"swapped"}


def test_a_repeated_history_query_reads_no_file(lab):
    run_study(
        lab, NEAR_DUPLICATES + '\ntrain["t"], test["t"] = range(80), range(20)', 'group = "t"\ntime = "t"'
    )
    with lab.open_registry() as registry, registry.db.read() as connection:
        version = versions.load_current_version(connection, "one")
        first = build_split_history(connection, create_split_comparer(registry.store), version, "test")
        with mock.patch.object(registry.store, "get", side_effect=AssertionError):
            assert (
                build_split_history(connection, create_split_comparer(registry.store), version, "test")
                == first
            )


def test_examples_are_compared_with_the_lock_free_and_a_split_registered_meanwhile_counts(lab, monkeypatch):
    run_study(lab)
    open_held_out, same_examples = opening.open_held_out_splits, comparison.find_shared_examples
    comparisons = []

    def compare_outside_lock(*args, **options):
        with lab.client() as client:
            # This fails if the write lock is held.
            client.executescript("PRAGMA busy_timeout = 0; BEGIN IMMEDIATE; ROLLBACK")
        comparisons.append(args)
        if len(comparisons) == 1:
            run_study(
                lab, "train = {k: v[::-1] for k, v in test.items()}; test = {'z': x[:5, 0]}", name="rival"
            )
        return same_examples(*args, **options)

    def open_with_patched_comparison(registry, *args):
        # Clear the cache: the warning at the start of the run has made every comparison.
        comparison._CACHES.pop(registry.store, None)
        with mock.patch.object(comparison, "find_shared_examples", compare_outside_lock):
            return open_held_out(registry, *args)

    monkeypatch.setattr(opening, "open_held_out_splits", open_with_patched_comparison)
    run_study(lab, should_open=True)
    assert len(comparisons) > 1
    assert toy.get_standings(lab, "one")["n"] == ("exploratory", "20 examples also in a development split")


def test_an_opening_with_digests_of_format_1_counts_and_keeps_its_old_reasons(lab):
    uppercase_copies = SENTENCES + 'test["text"][:3] = [texts[0], texts[1].upper(), texts[2].upper()]'
    with patch_release_1_digests():
        assert run_study(lab, uppercase_copies, should_open=True).in_development == 3
    with lab.open_registry() as registry, registry.db.read() as connection:
        assert compute_legacy_split_history(connection, registry.store, 1, "test", None) == (set(), 1)
    second_history = run_study(
        lab, SENTENCES + 'test["text"] = [text.title() for text in test["text"]]', name="two"
    )
    assert len(second_history.before_freeze) == 1


@pytest.mark.slow
def test_a_split_opened_by_release_1_is_recognised_in_another_order(lab):
    RELEASES[0].restore(lab, "registry")
    with lab.open_registry() as registry, registry.db.read() as connection:
        opened_split = get_version_splits(
            connection, versions.load_current_version(connection, "amended").id
        )["test"]
        assert example_digests_v2.read_digest_file(registry.store.get(opened_split.digests_sha256)) is None
        data = arrays.decode_arrays(registry.store.get(opened_split.sha256))
    copy = {name: column[::-2].tolist() for name, column in data.items()}
    run_study(lab, f"test = {copy}", should_open=True)
    assert "examples opened 2 times before" in toy.get_standings(lab, "one")["n"][1]


def test_an_archive_that_left_out_digests_of_both_formats_gets_both_back(lab, tmp_path):
    with patch_release_1_digests():
        run_study(lab)
    run_study(lab, name="two")
    assert len(lab.sql("SELECT DISTINCT digests_sha256 FROM split")) == 4
    lab.ok("export", "-o", "slim.zip")
    other = Lab(tmp_path / "other")
    other.ok("import", lab.directory / "slim.zip")
    assert run_study(other).frozen_alike == ("two",)
    assert not any(check["skipped"] for check in other.json("audit"))


def test_the_starter_is_not_confirmed_twice_by_moving_its_train_size(lab):
    lab.ok("new", "demo")
    assert "Advice" not in lab.ok("plan", "demo")
    lab.ok("run", "demo", "--set", "train.epochs=1", "--open")
    lab.edit("demo/data.py", "[329, 449]", "[330, 449]")
    lab.ok("run", "demo", "--as", "again", "--open")
    assert toy.get_standings(lab, "demo")["deep_wins"][0] == "confirmatory"
    assert toy.get_standings(lab, "again")["deep_wins"][0] == "exploratory"


def test_only_plan_advises_an_identity_column_and_only_for_float_data(lab):
    assert "data.identity" in lab.ok("plan", write_loader_study(lab))
    assert "data.identity" not in lab.call("run", "one.toml").text
    assert "data.identity" not in lab.ok("plan", write_loader_study(lab, SENTENCES))
