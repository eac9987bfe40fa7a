"""Locate, download and hash a model's files."""

import hashlib
import json
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sealbook import InputError

# Weights, configuration and tokenizer. Never pickled weights, and never the repository's own code.
_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")


def require_transformers() -> None:
    """Raise `InputError` if Hugging Face transformers is not installed."""
    if find_spec("transformers") is None:
        raise InputError(
            "The early-exit studies need Hugging Face transformers, which is not installed. "
            "Add the text extra: in Sealbook's checkout, pip install '.[text]'"
        )


@dataclass(frozen=True)
class ModelSource:
    """A model's location: a local directory, or a hub name with an optional revision."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, model: str) -> "ModelSource":
        """Parse `model` as a local directory, or else as a Hugging Face `name[@revision]`.

        Raises:
            InputError: `model` is empty or looks like a path, but there is no such directory.
        """
        path = Path(model).expanduser()
        if _is_readable_directory(path):
            return cls(str(path.resolve()))
        if model.startswith((".", "/", "~")) or not model:
            raise InputError(
                f'There is no model directory "{model}"; a relative path starts at the protocol file. '
                "Set data.model to a full path or a hub name."
            )
        name, _, revision = model.partition("@")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def is_local(self) -> bool:
        """Whether the model is a local directory rather than a hub name."""
        return Path(self.name).is_absolute()

    def fetch_directory(self) -> Path:
        """Return the model's directory, downloading it if needed. Raise `InputError` if it is incomplete."""
        require_transformers()
        directory = Path(self.name) if self.is_local else self._download_snapshot()
        if not (directory / "config.json").is_file() or not any(directory.glob("*.safetensors")):
            raise InputError(
                f"The model {self} lacks config.json or .safetensors weights. "
                "Use a decoder saved by transformers with save_pretrained()."
            )
        return directory

    def compute_local_digest(self) -> str | None:
        """Return one SHA-256 over a local model's files, or None for a hub model."""
        if not self.is_local:
            return None
        return hashlib.sha256(json.dumps(hash_model_files(self.fetch_directory())).encode()).hexdigest()

    def _download_snapshot(self) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()  # They would garble the progress bars of `sealbook run`.
        try:
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=list(_PATTERNS)))
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot fetch the model {self} from the Hugging Face hub ({type(error).__name__}). "
                "Check the name and the connection, or set data.model to a directory's full path."
            ) from None


def _is_readable_directory(path: Path) -> bool:
    """Return whether `path` is a directory. Raise `InputError` if permission is denied."""
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                entry.stat(follow_symlinks=False)
    except PermissionError as error:
        raise InputError(f"Cannot read the model directory {path}: {error.strerror}.") from None
    except (OSError, ValueError):
        return False
    return True


def hash_model_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each weights, configuration and tokenizer file in `directory`, by file name."""
    digests = {}
    for path in sorted({path for pattern in _PATTERNS for path in directory.glob(pattern)}):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
