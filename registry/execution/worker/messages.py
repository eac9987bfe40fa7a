"""The types of message that a job's process, or the server that forked it, sends to the job's supervisor."""

from typing import Literal

MessageType = Literal[
    "started", "imported", "updates", "returned", "loaded", "result", "fork_unsafe", "exited"
]
"""A job's process sends the first six, in this order, and its fork server the last two."""
