"""Static checks of claims, which find mistakes before the opening, while they can still be corrected."""

import ast
import glob
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from sqlalchemy import Connection

from registry import limits
from registry.claims.evidence import load_evidence
from registry.claims.selection import list_parameter_labels
from registry.db import ledger
from registry.db.seal.claims import ScoreRow, list_claim_rows
from registry.db.seal.openings import list_study_openings
from registry.errors import InputError, suggest_name
from registry.formats.values import to_label_text
from registry.model.caveats import format_truncated_list, quote_names
from registry.model.protocol import Claim
from registry.model.source import is_built_in_function
from registry.model.states import Standing, Verdict
from registry.registration.draft import Draft
from registry.stats.estimates import UNIT_INTERVAL_STATISTICS

_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class _LintWarning:
    message: str
    is_misspelling: bool = False


def lint_claims(connection: Connection | None, draft: Draft, *, is_rehearsal: bool) -> list[str]:
    """Return warnings about likely mistakes in a study's claims, such as a score name that no stage records.

    Args:
        connection: A connection to the registry, from which earlier scores are read, or None if there is
            none.
        draft: The study version that is about to be registered.
        is_rehearsal: Whether the run is a rehearsal. If so, a likely misspelling is only a warning, because a
            stage may build a name at run time, and the rehearsal will show which names exist.

    Raises:
        InputError: A claim's ground-truth column is text where its statistic needs numbers, or a name is
            almost certainly misspelled.
    """
    if not draft.protocol.claim:
        return []
    if connection and not draft.is_new and list_study_openings(connection, draft.protocol.name):
        return []
    linter = _ClaimLinter(draft, _list_recorded_scores(connection, draft))
    incomplete_notes = _find_incomplete_claims(connection, draft)
    warnings = []
    for claim in draft.protocol.claim:
        claim_warnings = list(linter.find_warnings(claim))
        for warning in claim_warnings:
            if warning.is_misspelling and not is_rehearsal and linter.has_user_stages:
                raise InputError(
                    f'claim "{claim.name}": {warning.message}\n'
                    "If a stage computes that name, run with --rehearse first, which will show it."
                )
        warnings += [f'Check the claim "{claim.name}": {warning.message}' for warning in claim_warnings]
        if claim.name in incomplete_notes and not (claim_warnings or is_rehearsal):
            warnings.append(
                f'The rehearsal left the claim "{claim.name}" incomplete: {incomplete_notes[claim.name]}'
            )
    return warnings


def _list_recorded_scores(connection: Connection | None, draft: Draft) -> list[ScoreRow]:
    if connection is None or draft.previous is None:
        return []
    evidence = load_evidence(connection, draft.previous, ledger.get_ledger_head(connection).id)
    return evidence.scores if evidence else []


def _find_incomplete_claims(connection: Connection | None, draft: Draft) -> dict[str, str | None]:
    rows = list_claim_rows(connection, draft.protocol.name) if connection and not draft.is_new else []
    return {
        row.name: row.note
        for row in rows
        if (row.verdict, row.standing) == (Verdict.INCOMPLETE, Standing.DEVELOPMENT)
    }


class _ClaimLinter:
    """Checks the names in a claim against the study's parameters, source code and recorded scores."""

    def __init__(self, draft: Draft, recorded: list[ScoreRow]) -> None:
        self._draft, self._recorded, protocol = draft, recorded, draft.protocol
        opening_stages = {stage.name for stage in protocol.stage if stage.opens}
        self._held_out_stages = [
            stage for stage in protocol.stage if opening_stages & protocol.find_upstream_stages(stage.name)
        ]
        self.has_user_stages = not all(
            is_built_in_function(draft.code[stage.name].function) for stage in self._held_out_stages
        )
        self._files = {content for source in draft.sources for content in source.files.values()}

    def find_warnings(self, claim: Claim) -> Iterator[_LintWarning]:
        """Yield a warning for each likely mistake in `claim`.

        Examples are a score name that no stage seems to record, a seed that no job uses, and a test threshold
        outside the range of the claim's statistic.
        """
        scores = {row.name for row in self._recorded}
        yield from self._check_name("score", claim.score, scores)
        for key, requested in (("arm", claim.arms), ("endpoint", [claim.endpoint])):
            known = {
                value for stage in self._draft.protocol.stage for value in list_parameter_labels(stage, key)
            }
            known |= {getattr(row, key) for row in self._recorded} - {None}
            for name in filter(None, requested):
                yield from self._check_name(key, name, known)
            in_grid = {
                value for stage in self._held_out_stages for value in list_parameter_labels(stage, key)
            }
            if requested == [None] and len(in_grid) > 1:
                yield _LintWarning(
                    f"it names no {key}, and the grid has {format_truncated_list(quote_names(in_grid))}."
                )
        if claim.statistic in UNIT_INTERVAL_STATISTICS and not -bool(claim.versus) < claim.margin < 1:
            yield _LintWarning(
                f"its margin of {claim.margin:g} cannot be crossed by a statistic between 0 and 1."
            )
        if claim.statistic in ("auc", "rmse") and self._is_text_by_column.get(claim.label or ""):
            raise InputError(f'claim "{claim.name}": the label "{claim.label}" is text, and must be numbers.')
        if claim.score not in scores and (keys := self._unlabelled_grid_keys):
            yield _LintWarning(
                f"jobs that differ only in {format_truncated_list(keys)} would score the same arm. "
                'Give them "arm=".'
            )
        if claim.label and self._is_text_by_column:
            yield from self._check_name("label", claim.label, {*self._is_text_by_column, *scores})
        grids = (stage.grid.get("seed", ()) for stage in self._draft.protocol.stage)
        seeds = {limits.to_int64_or_none(seed) for grid in grids for seed in grid}
        missing = [str(s) for s in claim.seeds if s not in seeds | {row.seed for row in self._recorded}]
        if seeds and missing:
            yield _LintWarning(
                f"no grid has the seed {format_truncated_list(missing)}. {suggest_name('', map(str, seeds))}"
            )

    def _check_name(self, kind: str, name: str, known: Collection[str]) -> Iterator[_LintWarning]:
        if not self._files or name in known or name in self._parameter_strings:  # a stored draft has no files
            return
        if any(
            name in _extract_literals(content).texts for content in self._files if name.encode() in content
        ):
            return
        source_literals = [_extract_literals(content) for content in self._files]
        matches_f_string = any(
            fnmatchcase(name, pattern) for literals in source_literals for pattern in literals.patterns
        )
        texts = {*self._parameter_strings, *(text for literals in source_literals for text in literals.texts)}
        if not matches_f_string:
            closest = _find_closest_name(name, known) or _find_closest_name(name, texts)
            suggestion = (
                suggest_name(name, [closest] if closest else known)
                if closest or known
                else "A rehearsal would tell."
            )
            yield _LintWarning(
                f'no stage seems to record the {kind} "{name}". {suggestion}', closest is not None
            )

    @cached_property
    def _parameter_strings(self) -> set[str]:
        strings: set[str] = set()
        pending: list[object] = [part for s in self._draft.protocol.stage for part in (s.params, s.grid)]
        for value in pending:
            if isinstance(value, dict):
                pending += [*value, *value.values()]
            elif isinstance(value, list):
                pending += value
            else:
                strings.add(str(to_label_text(value)))
        return strings

    @cached_property
    def _is_text_by_column(self) -> dict[str, bool]:
        """For each column name of the held-out data splits, whether that column holds text."""
        held_out = (split for split in self._draft.splits.values() if split.held_out)
        return {name: column.dtype == object for split in held_out for name, column in split.columns.items()}

    @cached_property
    def _unlabelled_grid_keys(self) -> list[str]:
        """The quoted names of grid parameters that may cause different jobs' scores to be indistinguishable.

        Scores are identified only by the labels `arm`, `seed` and `endpoint`, so jobs that differ only in
        another parameter record scores with equal labels. Such a parameter is listed if it has several values
        in every stage that uses held-out data.

        The list is empty if the study's source code passes `arm=` or `endpoint=` anywhere, because the code
        may then set distinct labels itself.
        """
        varied = [
            {key for key, values in stage.grid.items() if values[1:]} for stage in self._held_out_stages
        ]
        keys = set.intersection(*varied) - {"arm", "seed", "endpoint"} if varied and self._files else set()
        has_labels = keys and any(
            _extract_literals(content).keywords & {"arm", "endpoint"} for content in self._files
        )
        return [] if has_labels else quote_names(keys)


def _find_closest_name(name: str, known: Collection[str]) -> str | None:
    by_folded = {other.casefold(): other for other in sorted(known)}
    close = get_close_matches(name.casefold(), by_folded, n=1, cutoff=_MIN_SIMILARITY)
    return by_folded[close[0]] if close else None


@dataclass(frozen=True)
class _SourceLiterals:
    texts: set[str]  # constants (truncated) and keyword names, as in `dict(correct=hits)`
    keywords: set[str]
    patterns: list[str]  # glob patterns for the f-strings that contain literal text


@lru_cache(maxsize=256)
def _extract_literals(content: bytes) -> _SourceLiterals:
    literals = _SourceLiterals(set(), set(), [])
    for node in ast.walk(ast.parse(content)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float):
            literals.texts.add(str(node.value)[: limits.MAX_NAME_LENGTH])
        elif isinstance(node, ast.keyword) and node.arg:
            literals.texts.add(node.arg)
            literals.keywords.add(node.arg)
        elif isinstance(node, ast.JoinedStr):
            parts = [str(part.value) if isinstance(part, ast.Constant) else None for part in node.values]
            if any(parts):
                literals.patterns.append("".join(glob.escape(part) if part else "*" for part in parts))
    return literals
