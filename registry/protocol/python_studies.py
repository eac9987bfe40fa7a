"""Studies that are declared in Python, which produce the same document as a TOML protocol file."""

import inspect
import os
import re
import runpy
import sys
import tokenize
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from registry import limits
from registry.errors import InputError, SealbookError, suggest_name
from registry.model.protocol import DataSpec
from registry.protocol.toml_files import Document, make_paths_absolute, read_protocol
from registry.source import excerpts, importer, notebooks

F = TypeVar("F", bound=Callable[..., Any])
Need = str | Callable[..., Any]

NOTEBOOK = "<notebook>"  # a file name that never exists, so that commands run the study as stored
_READS_ARGUMENTS = re.compile(rb"parse_(known_)?args\(|\bsys\.argv\b")
is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)


@dataclass(frozen=True)
class StudyDefinition:
    """A study that was declared in Python, converted to the form of a TOML protocol.

    Attributes:
        origin: The Python file that declares the study, or a placeholder path for a notebook.
        document: The protocol as a dict, with absolute paths.
        excerpts: For each "file.py:function" reference, source code with only the statements that the
            function needs.
        study_names: The globals of `origin` that hold a `Study`.
    """

    origin: Path
    document: Document
    excerpts: dict[str, bytes] = field(default_factory=dict)
    study_names: tuple[str, ...] = ()

    def is_source_excerpt_current(self, candidate: bytes, function: str) -> bool:
        """Return whether the previously stored source `candidate` can still be used to run `function`.

        It can if all its top-level statements occur in the Python file that declares the study, and they
        include every statement that the function named `function` depends on. The result is always False for
        a study in a notebook.
        """
        return self.origin.name != NOTEBOOK and excerpts.is_valid_excerpt(
            candidate, _read_source_text(self.origin), function, self.study_names
        )


class StudyDeclaration:
    """The base class of `sealbook.Study`, which declares a study's loader, stages and claims."""

    def __init__(self, name: str, *, question: str = "", **keys: Any) -> None:
        """Declare a study. Keywords are the keys of a TOML protocol, and are validated when it is run.

        Args:
            name: The name under which the study is registered.
            question: The research question that the study answers.
            **keys: Other top-level protocol keys, such as `primary`, and `[data]` keys, such as `held_out`.
        """
        self.name = name
        self._namespace = sys._getframe(1).f_globals
        self._data = {key: keys.pop(key) for key in DataSpec.model_fields if key in keys}
        self._top_level_keys = {"question": question, **keys}
        self._stages: dict[str, Document] = {}
        self._claims: dict[str, Document] = {}

    def __repr__(self) -> str:
        return f"Study({self.name!r}, stages={list(self._stages)})"

    def claim(self, name: str, **keys: Any) -> None:
        """Declare a claim to be tested on held-out data, replacing any claim with the same name.

        Args:
            name: The claim's name.
            **keys: The keys of a `[[claim]]` table, such as `score`, `arm`, `versus` and `expect`.

        Raises:
            InputError: `name` is not valid text.
        """
        self._claims[limits.validate_text("A claim's name", name)] = {"name": name, **keys}

    @overload
    def data(self, function: F, /, **keys: Any) -> F: ...
    @overload
    def data(self, /, **keys: Any) -> Callable[[F], F]: ...
    def data(self, function: F | None = None, /, **keys: Any) -> F | Callable[[F], F]:
        """Declare the study's data loader. Use it as `@study.data` or `@study.data(...)`.

        Args:
            function: The loader, which returns the splits. It must be defined at the top level of a file or
                cell.
            **keys: The keys of the `[data]` table, such as `held_out` and `args`.

        Returns:
            `function` unchanged, or a decorator if `function` is omitted.
        """

        def declare_loader(loader: F) -> F:
            self._data |= {"load": loader, **keys}
            return loader

        return declare_loader if function is None else declare_loader(function)

    @overload
    def stage(self, function: F, /, **keys: Any) -> F: ...
    @overload
    def stage(self, /, **keys: Any) -> Callable[[F], F]: ...
    def stage(self, function: F | None = None, /, **keys: Any) -> F | Callable[[F], F]:
        """Declare a stage. Use it as `@study.stage` or `@study.stage(...)`.

        In a notebook, a stage replaces an earlier one with the same name.

        Args:
            function: The stage's function, which takes a `Job`. Its name is the stage's default name.
            **keys: The keys of a `[[stage]]` table, such as `name`, `grid`, `params` and `opens`. `needs`
                takes stage functions or names.

        Returns:
            `function` unchanged, or a decorator if `function` is omitted.

        Raises:
            InputError: `function` is not callable, `needs` is invalid or ambiguous, or a file declares two
                stages with the same name.
        """

        def declare_stage(stage: F) -> F:
            if not callable(stage):
                raise InputError(
                    f'study.stage takes a function, not {stage!r:.60}. Write name="..." or use script.'
                )
            self._add_stage(getattr(stage, "__name__", ""), stage, keys)
            return stage

        return declare_stage if function is None else declare_stage(function)

    def script(self, path: str | Path, **keys: Any) -> str:
        """Declare a stage that runs a Python script.

        Args:
            path: The script's path, absolute or relative to the study's file. Its stem is the default name.
            **keys: The keys of a `[[stage]]` table, such as `name`, `grid`, `args` and `needs`.

        Returns:
            The stage's name, for use in another stage's `needs`.

        Raises:
            InputError: `path` is not a path, `needs` is invalid or ambiguous, or a file declares two stages
                with the same name.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"study.script takes the path of a script, not {type(path).__name__}.")
        return self._add_stage(Path(path).stem, str(path), keys)

    def definition(self) -> StudyDefinition:
        """Build the protocol that has been declared so far.

        Returns:
            The protocol document, with the source excerpts of the functions in the study's file or notebook.

        Raises:
            InputError: The study has `[data]` keys but no loader, a function cannot be captured as source, or
                a value is an array of dates or durations.
        """
        file = self._namespace.get("__file__")
        origin = Path(file).resolve() if file and Path(file).is_file() else Path.cwd() / NOTEBOOK
        study_names = tuple(
            key for key, value in self._namespace.items() if isinstance(value, StudyDeclaration)
        )
        study_definition = StudyDefinition(origin, {"name": self.name}, study_names=study_names)
        document = self._top_level_keys | {"stage": list(self._stages.values())}
        document |= {"claim": list(self._claims.values())} if self._claims else {}
        document |= {"data": self._data} if self._data else {}
        if self._data and "load" not in self._data:
            raise InputError(
                f"{self.name} has no loader. Put @study.data above the function that returns its splits."
            )
        study_definition.document.update(
            _convert_to_toml_types(
                document, lambda function: self._capture_function(function, study_definition)
            )
        )
        make_paths_absolute(study_definition.document, origin.parent)
        return study_definition

    def _add_stage(self, default_name: str, run: Need, keys: Mapping[str, Any]) -> str:
        stage = {"name": default_name, "run": run, **keys}
        limits.validate_text("A stage's name", stage["name"])
        if "needs" in keys:
            needs = (
                [keys["needs"]]
                if isinstance(keys["needs"], str) or callable(keys["needs"])
                else keys["needs"]
            )
            if not isinstance(needs, Iterable):
                raise InputError(f"needs takes stages' functions or names, not {type(needs).__name__}.")
            stage["needs"] = list(map(self._get_stage_name, needs))
        if stage["name"] in self._stages and "__file__" in self._namespace:
            raise InputError(f'{self.name} has two stages called "{stage["name"]}". Give one another name.')
        self._stages[str(stage["name"])] = stage
        return str(stage["name"])

    def _get_stage_name(self, need: Need) -> str:
        if not callable(need):
            return need
        names = [name for name, stage in self._stages.items() if stage["run"] is need]
        if names[1:]:
            raise InputError(
                f'"{need.__name__}" is the function of several stages. Put their names in needs.'
            )
        return names[0] if names else need.__name__

    def _capture_function(self, function: Callable[..., Any], study_definition: StudyDefinition) -> str:
        """Return the "file.py:name" reference of `function`, a stage or data loader.

        If `function` is defined in the study's own file or notebook, the source code that it needs is also
        added to `study_definition.excerpts`.
        """
        unwrapped = inspect.unwrap(function)
        name = getattr(unwrapped, "__qualname__", repr(unwrapped))
        function_globals = getattr(unwrapped, "__globals__", None)
        if function_globals is None or not name.isidentifier():
            raise InputError(
                f"{self.name} uses {name:.80}, which is no function at the top level of a file or cell."
            )
        if function_globals is not self._namespace:
            return f"{function_globals['__file__']}:{name}"
        if study_definition.origin.name == NOTEBOOK:
            file = study_definition.origin.with_name("notebook_cells.py")
            content = notebooks.build_notebook_excerpt(function_globals, name, study_definition.study_names)
        else:
            file = study_definition.origin
            content = excerpts.build_file_excerpt(_read_source_text(file), name, study_definition.study_names)
        if (
            file == study_definition.origin
            and sys.argv[1:]
            and Path(sys.argv[0]).name == file.name
            and _READS_ARGUMENTS.search(content)
        ):
            raise InputError(
                f'"{name}" depends on the command line, which its jobs do not get.\n'
                "Parse it in the __main__ block, and pass the values on as study.run(set={...})."
            )
        study_definition.excerpts[f"{file}:{name}"] = content
        return f"{file}:{name}"


def load_protocol_document(path: Path) -> Document:
    """Return the protocol document of the TOML file or Python study at `path`."""
    return load_python_study(path.resolve()).document if path.suffix == ".py" else read_protocol(path)


def load_python_study(path: Path, name: str | None = None) -> StudyDefinition:
    """Execute the file at `path`, without its `__main__` block, and return its study's definition.

    If the file declares several studies, `name` selects one.

    Raises:
        InputError: The file cannot be read or executed, or no single study is selected.
    """
    if "Study(" not in _read_source_text(path):  # executing a plain script could start training
        raise InputError(f"{path.name} declares no sealbook.Study. To run a script, make it a stage of one.")
    argv, token = sys.argv, is_loading.set(True)
    try:
        sys.argv = [str(path)]
        with redirect_stdout(sys.stderr), importer.add_import_paths([str(path.parent)]):
            namespace = runpy.run_path(str(path), run_name="sealbook_study")
    except SealbookError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{path.name} could not be loaded.\n{importer.format_user_traceback(error)}"
        ) from None
    finally:
        sys.argv = argv
        is_loading.reset(token)
    studies = {value.name: value for value in namespace.values() if isinstance(value, StudyDeclaration)}
    if study := next(iter(studies.values())) if len(studies) == 1 else studies.get(name or ""):
        return study.definition()
    suggestion = (
        f"Run one with its own `run` method. {suggest_name('', studies)}"
        if studies
        else "Assign one to a name."
    )
    raise InputError(f"{path.name} has {len(studies)} studies at its top level. {suggestion}")


def _read_source_text(path: Path) -> str:
    try:
        limits.require_within_limit(
            f"The size of {path.name} in bytes", path.stat().st_size, limits.MAX_SOURCE_BYTES
        )
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read the study {path}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _convert_to_toml_types(
    value: Any, capture_function: Callable[[Callable[..., Any]], str], key: object = None
) -> Any:
    """Return a copy of `value` with tuples, ranges and arrays converted to lists, and paths to strings.

    Args:
        capture_function: Converts a function under the key "run" or "load" to its "file.py:name" reference.
        key: The mapping key under which `value` is stored, if any.

    Raises:
        InputError: `value` contains an array of dates or durations.
    """
    if isinstance(value, Mapping):
        return {
            item_key: _convert_to_toml_types(item, capture_function, item_key)
            for item_key, item in value.items()
        }
    if callable(value) and key in ("run", "load"):
        return capture_function(value)
    if hasattr(type(value), "tolist"):
        if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):  # `tolist` may give integers
            raise InputError(f'"{key}" has the type {value.dtype}, which is not JSON. Write it as text.')
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple | range):
        return [_convert_to_toml_types(item, capture_function, key) for item in value]
    return value
