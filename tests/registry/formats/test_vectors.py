"""Fixed vectors for every stored hash. The expected values are those of Sealbook 0.1.0, and never change."""

import hashlib
import tomllib

import ml_dtypes
import numpy as np
import pytest

from registry.formats import arrays, events, example_digests_v2, keys
from registry.formats.example_digests_v1 import encode_digest_file_v1
from registry.formats.hashing import hash_bytes, hash_json, to_canonical_json
from registry.formats.manifest import FrozenJob, Manifest, hash_manifest
from registry.formats.values import to_label_text
from registry.model import job_graph
from registry.model.data import Split
from registry.model.protocol import Protocol
from registry.model.source import Source

PROTOCOL = Protocol.model_validate(
    tomllib.loads("""
        name = "wine"
        question = "Größer?"
        primary = ["gain"]
        report = "lab.page:section"
        table = [{ title = "t", sql = "SELECT 1" }]
        data = { load = "/a/data.py:load", held_out = ["test"], args = { path = "/a/b", draw = 1 } }

        [[stage]]
        name = "train"
        run = "/a/train.py:train"
        grid.seed = [2, 1]
        params.rate = 0.1
        timeout = 60.0

        [[stage]]
        name = "again"
        run = "/a/train.py:train"
        grid.seed = [1]
        params.rate = 0.1

        [[stage]]
        name = "certify"
        run = "lab.stages:certify"
        needs = ["train"]
        timed = true
        certifies = { split = "train", alpha = 0.1, delta = 0.05 }

        [[stage]]
        name = "evaluate"
        run = "lab.stages:evaluate"
        needs = ["train"]
        opens = ["test"]
        """)
)
SOURCE = Source("train.py:train", {"train.py": b"import model\r\n", "model.py": b""}, "/a")
CODE = {
    stage.name: job_graph.CodeReference(stage.run.removeprefix("/a/"), SOURCE.sha256)
    for stage in PROTOCOL.stage
}
SPLITS = {
    "train": Split("train", False, 3, "a" * 64, ("x",)),
    "test": Split("test", True, 3, "b" * 64, ("x",)),
}
PROTOCOL_HASH = "3055c9d219839eabe6f0b3c5509332d070ec013b90d20887e0029a3b08c85677"


def test_canonical_json():
    assert to_canonical_json({"b": [1.0, None, np.int8(2)], "a": "é"}) == '{"a":"é","b":[1.0,null,2]}'
    assert [to_label_text(value) for value in ("deep", 0.5, [1, True], None)] == [
        "deep",
        "0.5",
        "[1,true]",
        None,
    ]


def test_a_protocol_and_a_source():
    assert hash_json(PROTOCOL.to_canonical_dict()) == PROTOCOL_HASH
    assert SOURCE.sha256 == "fd93cbf40b795280a54177382c2171769262430cb8e414a7f3e827b5aa0b33e8"


def test_job_keys_and_a_version():
    job_keys = [job.key for job in job_graph.expand_jobs(PROTOCOL, CODE, SPLITS)]
    assert [key[:16] for key in job_keys] == [
        "a7789e89aa5f3ab7",
        "cff8e6dee2102ba8",
        "44edea52fd8ab387",  # the twin of the job before it
        "83e96bbe09872c17",
        "22ded2b5dc6bcac7",
    ]
    rehearsed = job_graph.expand_jobs(PROTOCOL, CODE, SPLITS, {"test": "train"})[-1]
    assert rehearsed.key == "dd27980d216a2911bc65d4d4346713bdd6f635f813a1987d3d9162745f2e5e0a"
    version = keys.hash_version(PROTOCOL_HASH, "c" * 64, {"train": "a" * 64, "test": "b" * 64}, job_keys)
    assert version == "9dc7ba36525ab1035ba738d3619869f1285ed3c8e21e7f5eafa832864fdd9be7"


def test_an_array_file_and_the_digests_of_its_examples():
    content = arrays.encode_arrays(
        {
            "x": np.array([[0.1, -0.0], [2.0, np.nan]], "float32"),
            "y": np.array([1, 2**40], ">i8"),
            "text": ["né", "b"],
            "id": ["7", "8"],
            "half": np.array([0.1, 3], "float16"),
            "flag": [True, False],
        }
    )
    assert hash_bytes(content) == "e242e8df1a0a231cf8869c546e046cbc68e378fa91a4e2b653485aa3b8b6a733"
    assert (
        hash_bytes(encode_digest_file_v1(content))
        == "e8842fed0b9b18121f148ee1ccbc3f8f548da19431f8bccdcb53da930ac0edad"
    )


def test_the_digests_of_format_2():
    """These values are those of Sealbook 0.2.0."""
    content = arrays.encode_arrays(
        {
            "x": np.array([[0.1, -0.0], [2.0, np.nan], [1_700_000_001, -np.inf]]),
            "y": np.array([0, -1, 1_800_000_000_000_000_001], ">i8"),
            "text": ["Né  ", "\ufb01n", "\ud800"],
            "id": ["007", "A17", "2301.12345"],
            "words": np.array([["a", "B"], ["1", "0.5"], ["", "1e-3"]]),
            "half": np.array([0.1, 3, 7], "float16"),
            "flag": [True, False, True],
        }
    )
    file = example_digests_v2.encode_digest_file(content)
    assert hash_bytes(file) == "3d1159a39ec05ee836b194dffad8a8947a364f868dbe60d7dd0344e4617cf4dd"
    by_name = {layout.name: digests for layout, digests in example_digests_v2.read_digest_file(file)}
    assert by_name["y"]["usual"][0] == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0
    _, blank = example_digests_v2.digest_column("a", np.array([" "], object))
    assert blank["usual"][0] == 0x2D06800538D394C2  # XXH3's published value for no bytes
    assert example_digests_v2.read_digest_file(encode_digest_file_v1(content)) is None


def test_the_later_forms_of_an_array_file():
    """These values are those of Sealbook 0.2.0."""
    split = arrays.encode_arrays(
        {
            "at": np.array(["2024-03-31", "2024-03-31T14:05:00.25", "NaT"], "datetime64[us]"),
            "note": np.array(["né", None, ""], object),
        }
    )
    assert hash_bytes(split) == "7c2ddae58472b3580a13806ce4899061449bd6be7d8c80bc2d8115fd099cfa35"
    assert (
        hash_bytes(example_digests_v2.encode_digest_file(split))
        == "3f248ace1ef560674eb4390bbb452eb61640068fbe2abfd37833ce4714ca1628"
    )
    state = arrays.encode_arrays(
        {"state": {0: np.ones(2, ml_dtypes.bfloat16)}, "betas": (0.9, None), "n": np.int8(1)}
    )
    assert b'["state",{"dict":[[0,{"array":"/state/0"}]]}],["betas",{"tuple":[0.9,null]}]' in state
    assert hash_bytes(state) == "2d6e8450d145bdf63845219bf4f9185853dc549f1a2970f1ad787ed6fffeb914"


def test_a_manifest():
    jobs = [FrozenJob("train", "k1", "c1"), FrozenJob("evaluate", "k2", None)]
    expected = (
        '{"jobs":[{"commit":"c1","key":"k1","stage":"train"},{"commit":null,"key":"k2","stage":"evaluate"}],'
        '"loader":"l","protocol":"p","splits":{"test":"t"},"study":"wine","version":2}'
    )
    assert Manifest("wine", 2, "p", "l", {"test": "t"}, jobs).content == expected
    assert hash_manifest(expected) == hashlib.sha256(expected.encode()).hexdigest()


def test_an_event():
    event = {"id": 2, "kind": "freeze", "subject": "wine v1", "happened_at": "2026-01-02T03:04:05Z"}
    event |= {"digests": "{}", "previous": events.GENESIS_HASH}
    assert events.hash_event(event) == "1bbe0d81c6fbf0d3f95f2365333111efd48fe9660f27f13b0e33d0a654a53af2"


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (19, "dd7a0305b275791b9b2b0241e73d95e2bfdc33317cf97c71000a33e8de177ae7"),
        (20, "7d1810271edba69cd55a9a0342fed836a25a2978ac1e62d6d7390fc503ca1076"),
    ],
)
def test_rows_on_either_side_of_the_number_from_which_they_are_packed(n, expected):
    columns = {
        ("event", int): [7] * n,
        ("seq", int): list(range(n)),
        ("job_id", int): [3] * n,
        ("name", str): [f"é{i}" for i in range(n)],
        ("step", int): [i or None for i in range(n)],
        ("value", float): [(1, -0.0)[i % 2] for i in range(n)],
        ("kind", str): ["finite"] * n,
        ("added_by_a_later_revision", str): [None] * n,
    }
    stored = [events.normalize_cells(kind, cells) for (_, kind), cells in columns.items()]
    assert events.hash_rows(dict(columns.keys()), stored) == expected
