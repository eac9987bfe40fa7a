"""What counts as a secret, and what does not."""

import json
import random
import string
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.redaction.job_secrets import JobSecrets, write_fingerprints
from registry.redaction.known_values import parse_environment_variable
from registry.redaction.scanner import ALLOW_VARIABLE, ScanDepth, SecretScanner

ROOT = Path(__file__).parents[3]
VALUE = "Zq7" + "rT2mK9vB4xW8nL5cD1"
SHA256 = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"


def generate_token(prefix, length):
    return prefix + "".join(random.Random(prefix).choices(string.ascii_letters + string.digits, k=length))


TOKENS = {
    "anthropic-key": generate_token("sk-ant-api03-", 95),
    "github-token": generate_token("ghp_", 36),
    "google-key": generate_token("AIzaSy", 33),
    "groq-key": generate_token("gsk_", 52),
    "huggingface-token": generate_token("hf_", 34),
    "json-web-token": ".".join(
        [generate_token("eyJ", 30), generate_token("eyJ", 60), generate_token("", 43)]
    ),
    "openai-key": generate_token("sk-proj-", 156),
    "private-key": "-----BEGIN RSA PRIVATE KEY-----\n"
    + (generate_token("", 64) + "\n") * 25
    + "-----END RSA PRIVATE KEY-----",
}


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("name", TOKENS)
def test_a_token_is_recognised_by_its_format(name):
    assert SecretScanner().redact(f"got ({TOKENS[name]}) back") == f"got ([{name}]) back"


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("postgresql://me:{}@db/lab", "url-password"),
        ("GET /v1/generate?key={}&n=1", "url-key"),
        ("https://bucket/x?X-Amz-Signature={}", "url-key"),
        ("Authorization: Bearer {}", "authorization"),
        ('API_KEY = "{}"', "API_KEY"),
        ('{{"hub_token": "{}"}}', "hub_token"),
        ("client_secret: {}", "client_secret"),
        ("train.py --api-key={}", "api-key"),
    ],
)
def test_a_value_is_recognised_by_what_precedes_it(template, name):
    assert SecretScanner().redact(template.format(VALUE)) == template.format(f"[{name}]")


@pytest.mark.parametrize(
    "text",
    [
        f'sha256 = "{SHA256}"',
        f'cache_key = "{SHA256}"',
        f'revision = "{SHA256[:40]}"',
        f'{{"key": "{SHA256}", "next_page_token": "{VALUE}"}}',
        'tokenizer = "Qwen/Qwen2.5-72B-Instruct-2024"',
        "max_tokens = 1000000000000000",
        'eos_token = "<|reserved_special_token_128|>"',
        "token = token_ids_of_batch_128",
        "token = DEFAULT_MASK_TOKEN_ID_50264",
        "token = T5TokenizerFast2024x(text)",
        'api_key = os.environ["OPENAI_API_KEY"]',
        "password = arguments.password1",
        'api_key = "your-api-key-1234567890"',
        "hf_" + "x" * 34,
        "risk-adjusted-return-on-capital-over-thirty-two-characters",
        "postgresql://USER:PASSWORD@HOST and s3://me:${PASSWORD}@host and f'x://{user}:{password}@h'",
        "postgresql://postgres:postgres@localhost/test",
        f"docker://ubuntu:24.04@sha256:{SHA256}",
        "http://localhost:8000?email=me@example.org",
        'if line == "-----BEGIN PRIVATE KEY-----":',
    ],
)
def test_ordinary_text_is_no_secret(text):
    assert SecretScanner().redact(text) == text


@pytest.mark.parametrize(
    "name",
    [
        "OPENAI_API_KEY",
        "HF_TOKEN",
        "PGPASSWORD",
        "AWS_SECRET_ACCESS_KEY",
        "MISTRAL_KEY",
        "apiKey2",
        "DB_USER_PASSWORD",
        "SLACK_USER_TOKEN",
        "LLAMA_INDEX_API_KEY",
        "NEXT_AUTH_SECRET",
    ],
)
def test_a_credential_variable_is_detected_in_every_encoding(name, monkeypatch):
    monkeypatch.setenv(name, value := f'{VALUE}/"é\\')
    scanner = SecretScanner.from_directories()
    for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="")):
        assert scanner.redact(f"a {spelling} b") == f"a [{name} from the environment] b"
        assert scanner.find_secrets(spelling, ScanDepth.KNOWN_VALUES)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "disabled1"),
        ("TOKENIZER", "gpt2-medium-2019"),
        ("MAX_TOKENS", "1000000000000000"),
        ("API_KEY_NAME", "Production2024"),
        ("PAD_TOKEN", "endoftext0"),
        ("METRIC_KEY", "eval_accuracy_top1"),
        ("TOKEN_POOLING", "mean_last4"),
        ("OPENAI_API_KEY", "sk-no-key-required"),
        ("S3_KEY", "Data/Train2.parquet"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-1/agent.2"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("GIT_AUTHOR_EMAIL", "someone1@example.org"),
        ("PWD", "/no/such/directory1"),
    ],
)
def test_an_ordinary_variable_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert SecretScanner.from_directories().redact(value) == value


@pytest.mark.parametrize(
    "line",
    ["JUDGE=gpt-4o-mini-2024", f"REVISION={SHA256[:40]}", "DB_PASSWORD=password123", "DATA=/mnt/a/b1"],
)
def test_a_setting_or_a_common_word_in_dotenv_is_redacted_but_never_refused(line):
    Path(".env").write_text(line)
    name, value = line.split("=")
    scanner = SecretScanner.from_directories()
    assert scanner.redact(value) == f"[{name} from .env]"
    assert scanner.find_secrets(value) == [] and scanner.redact(value, certain_only=True) == value


def test_dotenv_settings_do_not_garble_a_log():
    settings = "MODEL=gpt-4o-mini SPLIT=validation LR=0.000125 A_PASSWORD=postgres PGPASSWORD=12345678"
    Path(".env").write_text(settings.replace(" ", "\n") + "\nGOOGLE_CREDENTIALS=keys/sa-2024.json")
    text = "gpt-4o-mini validation 0.000125 postgresql 0.4123456789 keys/sa-2024.json"
    assert SecretScanner.from_directories().redact(text) == text


@pytest.mark.parametrize("width", [20, 37, 58])
def test_a_key_that_a_logger_wraps_is_redacted_on_each_line(width):
    key = TOKENS["anthropic-key"]
    lines = [f"  {key[start : start + width]}  train.py:7" for start in range(0, len(key), width)]
    redacted = SecretScanner(parse_environment_variable("API_KEY", key)).redact("\n".join(lines))
    assert redacted.count("[API_KEY from the environment]") >= len(key) // width
    assert not any(key[start : start + 12] in redacted for start in range(len(key) - 11))


def test_a_directory_in_dotenv_stays_readable_in_a_traceback(tmp_path):
    Path(".env").write_text(f"PYTHONPATH={tmp_path}")
    assert SecretScanner.from_directories().redact(f"{tmp_path}/train.py") == f"{tmp_path}/train.py"


@pytest.mark.parametrize(
    ("file_name", "content", "name"),
    [
        (".env", "SERVICE={}", "SERVICE"),
        (".env.local", "\ufeffAPI_KEY='{}'\r\n", "API_KEY"),
        ("prod.env", "DB=postgres://me:{}@db/lab", "DB"),
        (".env", "MISTRAL_API_KEYS=first,{}", "MISTRAL_API_KEYS"),
        ("credentials.py", 'KEYS = {{"cohere": ["{}"]}}', "KEYS"),
        (".envrc", "use flake\nexport HF_TOKEN={}", "HF_TOKEN"),
        ("credentials.py", 'KEY: str = "{}"', "KEY"),
        ("secrets.yaml", "openai:\n  token: {}", "token"),
        ("api_key.txt", "{}\n", "api_key"),
        (".netrc", "machine api.wandb.ai\n  login user\n  password {}", "password"),
    ],
)
def test_the_values_of_secret_files_are_known(file_name, content, name):
    Path(file_name).write_text(content.format(VALUE))
    (match,) = SecretScanner.from_directories().find_secrets(f"<{VALUE}>")
    assert (match.start, match.end, str(match.secret)) == (1, 22, f"{name} from {file_name}")


def test_the_password_in_a_url_is_redacted_by_itself_too():
    Path(".env").write_text("DB=postgres://me:hunter2@hunter2@db.invalid/lab")
    assert SecretScanner.from_directories().redact("wrong: hunter2@hunter2") == "wrong: [DB from .env]"


def test_allowing_a_variable_allows_its_value_under_every_name_and_no_other(monkeypatch):
    allowed, other = TOKENS["huggingface-token"], generate_token("hf_A", 33)
    monkeypatch.setenv("HF_TOKEN", allowed)
    monkeypatch.setenv(ALLOW_VARIABLE, "OTHER, HF_TOKEN")
    assert SecretScanner.from_directories().redact(f"{allowed} {other}") == f"{allowed} [huggingface-token]"


def test_a_fingerprint_finds_a_value_that_it_does_not_hold(tmp_path):
    write_fingerprints(tmp_path, parse_environment_variable("API_KEY", VALUE))
    written = (tmp_path / "fingerprints").read_text()
    assert VALUE[:4] not in written and VALUE[:4].encode().hex() not in written
    text = JobSecrets(tmp_path, []).get_scanner().redact(f"{VALUE[:-1]}x {VALUE}")
    assert text == f"{VALUE[:-1]}x [API_KEY from the environment]"


@given(st.lists(st.integers(0, 400), max_size=6), st.sampled_from([VALUE, *TOKENS.values()]))
def test_a_secret_is_detected_across_any_chunk_boundary(split_offsets, value):
    content = f"{'a ' * 100}{value} b".encode()
    bounds = [0, *sorted(split_offsets), len(content)]
    chunks = [content[start:end] for start, end in pairwise(bounds)]
    scanner = SecretScanner(parse_environment_variable("API_KEY", VALUE))
    assert scanner.find_secret_in_chunks(chunks, ScanDepth.TOKENS) is not None


@pytest.mark.parametrize("text", [*TOKENS.values(), f'"api_key": "{VALUE}"', f"x://me:a!{VALUE}@h"])
def test_no_part_of_a_secret_is_released_while_it_is_being_written(text):
    scanner, content = SecretScanner(), f"before {text}".encode()
    assert scanner.find_secrets(content)
    released = {
        content[: scanner.find_redactable_prefix_length(content[:end])] for end in range(len(content))
    }
    assert released <= {b"", b"before ", b'before "'}


def test_an_unterminated_word_is_not_buffered_indefinitely():
    assert SecretScanner().find_redactable_prefix_length(b"a" * 100_000) > 90_000


def test_the_built_in_studies_and_the_examples_hold_no_secret():
    directories = ("runners", "analyses", "examples", "registry", "docs")
    paths = [path for name in directories for path in (ROOT / name).rglob("*.*") if path.suffix != ".pyc"]
    assert len(paths) > 400
    assert [
        path for path in paths if path.is_file() and SecretScanner().find_secrets(path.read_bytes())
    ] == []
