"""Conversion of SIGINT, SIGTERM and SIGHUP to an exception.

The exception lets a command record that its running attempts were interrupted before it exits.
"""

import signal


class SignalInterrupt(BaseException):
    """Raised in the main thread on SIGINT, SIGTERM or SIGHUP. Its only argument is the signal number."""


def install_signal_handlers() -> None:
    """Make SIGINT, SIGTERM and SIGHUP raise `SignalInterrupt`. SIGHUP stays ignored if it already is."""
    signal.signal(signal.SIGINT, _raise_signal_interrupt)
    signal.signal(signal.SIGTERM, _raise_signal_interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, _raise_signal_interrupt)


def _raise_signal_interrupt(signal_number: int, _: object) -> None:
    for ignored_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored_signal, signal.SIG_IGN)  # a second Ctrl-C must not interrupt the recording
    raise SignalInterrupt(signal_number)
