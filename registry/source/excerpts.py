"""Extracts an excerpt: the top-level statements of a Python study's file that one function needs.

The excerpt is the function's source, which is hashed, stored and run, so an edit elsewhere in the file reruns
nothing. A statement that may affect the function is included, since a rerun costs less than a wrong result.
Like any rule that determines a hash, this must not change once it is released.
"""

from collections.abc import Collection, Iterable

from registry.errors import InputError
from registry.model.source import EXCERPT_HEADER
from registry.source.statements import Statement, analyze_statements


def build_file_excerpt(
    text: str, function: str, study_names: Collection[str], *, local_annotations: bool = True
) -> bytes:
    """Return a source file with only those top-level statements of `text` that `function` needs.

    Args:
        text: The source of a Python file that declares a study.
        function: The name of a top-level function in that file.
        study_names: The globals that hold a `Study`. Statements that use one only declare or run the study,
            and are excluded.
        local_annotations: Whether names in the annotations of local variables count as needed.

    Raises:
        InputError: `function`, or a name that it needs, is bound by an excluded statement.
    """
    statements, excluded_names = _exclude_study_statements(
        analyze_statements(text, tuple(study_names), local_annotations), study_names
    )
    included = {index for index, statement in enumerate(statements) if statement.has_global_effect}
    while True:
        needed = {function}.union(*(statements[index].uses for index in included))
        if (relevant := _find_relevant_statements(needed, included, statements)) <= included:
            break
        included |= relevant
    if function in excluded_names:
        raise InputError(
            f'"{function}" must be defined at the top level of its file. For variants, use a grid.'
        )
    if unavailable := sorted(needed & excluded_names):
        raise InputError(
            f'"{function}" needs "{unavailable[0]}", which is set where the study is declared or run, '
            "and its jobs would not see that.\n"
            "Give it in the stage's params, or set it only at the top of the file."
        )
    return assemble_excerpt(statements[index].text for index in sorted(included))


def is_valid_excerpt(candidate: bytes, text: str, function: str, study_names: Collection[str]) -> bool:
    """Return whether `candidate` is a valid excerpt of the Python source `text` for `function`.

    A valid excerpt consists of top-level statements of `text`, in order, and includes every statement that
    `function` needs. It need not equal the output of `build_file_excerpt`: Sealbook 0.2.0 kept extra
    statements on Python 3.12 and later, and on 3.14 omitted statements that only a local variable's
    annotation needs. Neither difference changes what the function computes.

    Args:
        study_names: The globals of `text` that hold a `Study`.
    """
    statements = _list_statement_texts(candidate.decode())
    if not _is_subsequence(statements, _list_statement_texts(text, study_names)):
        return False
    required = build_file_excerpt(text, function, study_names, local_annotations=False)
    return _is_subsequence(_list_statement_texts(required.decode()), statements)


def _list_statement_texts(text: str, study_names: Collection[str] = ()) -> list[str]:
    return [statement.text for statement in analyze_statements(text, tuple(study_names), True)]


def _is_subsequence(candidate: Iterable[str], sequence: Iterable[str]) -> bool:
    remaining = iter(sequence)
    return all(item in remaining for item in candidate)


def assemble_excerpt(statements: Iterable[str]) -> bytes:
    """Return the bytes of a Python file made of a fixed header comment and the source of `statements`."""
    return EXCERPT_HEADER + "".join(f"{text}\n" for text in statements).encode()


def _exclude_study_statements(
    all_statements: Iterable[Statement], study_names: Collection[str]
) -> tuple[list[Statement], set[str]]:
    """Remove the statements that declare or run a study, since a job must not execute them.

    Those are the `__main__` block, and statements that depend on the `Study` globals `study_names`.

    Returns:
        The remaining statements, and the names that the removed statements bind or mutate.
    """
    statements: list[Statement] = []
    excluded_names = set(study_names)
    for statement in all_statements:
        if statement.is_main_block or (
            not statement.is_definition
            and excluded_names & (statement.uses | statement.binds & {*study_names})
        ):
            variables = {name for earlier in statements if earlier.binds_mutable for name in earlier.binds}
            imported = {name for earlier in statements if earlier.is_import for name in earlier.binds}
            excluded_names |= (statement.binds - imported) | (statement.mutates & variables)
        else:
            statements.append(statement)
            excluded_names -= statement.binds
    return statements, excluded_names


def _find_relevant_statements(needed: set[str], included: set[int], statements: list[Statement]) -> set[int]:
    if any(statements[index].has_dynamic_lookup for index in included):
        return set(range(len(statements)))
    mutable = {name for statement in statements if statement.binds_mutable for name in statement.binds}
    shared = needed & mutable
    for statement in statements:  # aliases of a shared object, or of a part of it
        if statement.binds_mutable and statement.uses & shared:
            shared |= statement.binds
    # Once a library is seeded, each random draw depends on the earlier draws.
    is_seeded = any(statements[index].sets_seed for index in included)
    last_call = (
        max((index for index in included if statements[index].has_calls), default=0) if is_seeded else 0
    )
    return {
        index
        for index, statement in enumerate(statements)
        if needed & (statement.binds | statement.mutates | statement.may_rebind)
        or (statement.has_side_effects and statement.transitive_uses & shared)
        or (statement.has_calls and index < last_call)
    }
