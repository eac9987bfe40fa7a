"""The state machine of a study: its states, and the actions that each state allows."""

from enum import StrEnum


class StudyState(StrEnum):
    """The state of a study, which determines the actions that it allows."""

    DEVELOPING = "developing"
    FROZEN = "frozen"
    OPENED = "opened"
    AMENDED = "amended"  # changed since an opening, and developing again
    REFROZEN = "refrozen"  # amended and frozen again, with held-out jobs that need a new opening


class StudyAction(StrEnum):
    """An action on a study, which `TRANSITIONS` allows only in some states."""

    CHANGE = "change"
    AMEND = "amend"
    FREEZE = "freeze"
    REHEARSE = "rehearse"
    OPEN = "open"


# The states to which each action can lead. An action that is not listed is refused.
TRANSITIONS: dict[StudyState, dict[StudyAction, tuple[StudyState, ...]]] = {
    StudyState.DEVELOPING: {
        StudyAction.CHANGE: (StudyState.DEVELOPING,),
        StudyAction.AMEND: (StudyState.DEVELOPING,),
        StudyAction.FREEZE: (StudyState.FROZEN,),
    },
    StudyState.FROZEN: {
        StudyAction.CHANGE: (StudyState.DEVELOPING,),
        StudyAction.AMEND: (StudyState.DEVELOPING,),
        StudyAction.REHEARSE: (StudyState.FROZEN,),
        StudyAction.OPEN: (StudyState.OPENED,),
    },
    StudyState.OPENED: {StudyAction.AMEND: (StudyState.AMENDED,)},
    StudyState.AMENDED: {
        StudyAction.AMEND: (StudyState.AMENDED,),
        # The result is OPENED if the amendment changed no held-out job.
        StudyAction.FREEZE: (StudyState.REFROZEN, StudyState.OPENED),
    },
    StudyState.REFROZEN: {
        StudyAction.AMEND: (StudyState.AMENDED,),
        StudyAction.REHEARSE: (StudyState.REFROZEN,),
        StudyAction.OPEN: (StudyState.OPENED,),
    },
}


def has_transition(state: StudyState, action: StudyAction) -> bool:
    """Return whether a study in `state` allows `action`."""
    return action in TRANSITIONS[state]
