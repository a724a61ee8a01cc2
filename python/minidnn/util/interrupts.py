"""Holds Ctrl-C back until the trainer is between two steps, where its state is whole and can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self.pending = False
        self._impatient = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, Ctrl-C only sets `pending`. A handler that the program installed itself is left alone."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def impatient(self, allowed: bool) -> Iterator[None]:
        """Inside, if allowed, a second Ctrl-C raises at once: the user's code may never return."""
        self._impatient = allowed
        try:
            yield
        finally:
            self._impatient = False

    def _handle(self, *_: object) -> None:
        if self.pending and self._impatient:
            raise KeyboardInterrupt
        self.pending = True
