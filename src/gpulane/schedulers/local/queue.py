"""The queue's process: one loop that sleeps until a task ends, a client calls or time is up."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

if __name__ == "__main__":
    gc.set_threshold(100_000)  # collecting garbage would be a tenth of the imports' time

import msgspec

from gpulane.errors import StoreError
from gpulane.launch.site import Run
from gpulane.schedulers.local import processes
from gpulane.schedulers.local.connection import TROUBLE, QueueFiles
from gpulane.schedulers.local.dispatcher import Dispatcher
from gpulane.store.database import VERSION
from gpulane.store.jobs import Store
from gpulane.store.stored import StoredJob

IDLE_EXIT_S = 10.0
_TICK_S = 1.0
_CLOSE_TICK_S = 0.1
_TROUBLE_PATIENCE_S = 3.0  # before the clients hear that the store can't be written
_SAVE_DELAY_S = 0.1  # results are safe in the record, so the store is written in batches


class Queue:
    """Drives the dispatcher, and tells the connected clients of each save."""

    def __init__(self, store: Store, listener: socket.socket) -> None:
        self.store = store
        self.listener = listener
        self.dispatcher = Dispatcher(store)
        self.clients: dict[int, socket.socket] = {}
        self.is_stopping = False
        self._poller = select.poll()
        self._signals, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._store_version: object = None
        self._ticked = self._saved = self._worked = time.monotonic()
        self._has_unsaved = False
        self._failing_since: float | None = None
        listener.setblocking(False)
        self._poller.register(listener, select.POLLIN)
        self._poller.register(self._signals, select.POLLIN)
        self._poller.register(self.dispatcher.lanes.reports, select.POLLIN)
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        # Handled rather than ignored, since tasks would inherit that.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._stop)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def serve(self) -> None:
        """Work until SIGTERM comes, the queue has been idle a while, or the store is gone."""
        complaint = None
        while not self.is_stopping and time.monotonic() - self._worked < IDLE_EXIT_S:
            is_close = self.dispatcher.is_watching_closely
            next_tick = self._ticked + (_CLOSE_TICK_S if is_close else _TICK_S)
            callers = self._sleep(next_tick)
            is_tick = time.monotonic() >= next_tick
            if (callers or is_tick) and not self.store.database.is_in_place():
                return  # callers get no greeting, and so start a queue on the store that is there
            try:
                self._work(has_callers=bool(callers), is_tick=is_tick)
            except StoreError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    with suppress(OSError):  # the log is on the same disk
                        os.write(2, os.fsencode(f"{time.ctime()} {complaint}\n"))
            self._greet(callers)
        self.dispatcher.wind_down()

    def _work(self, has_callers: bool, is_tick: bool) -> None:
        """One turn of the loop: collect ends, read the store, start tasks, and save if due."""
        dispatcher, now = self.dispatcher, time.monotonic()
        if has_callers or dispatcher.jobs:
            self._worked = now
        finished = dispatcher.collect()
        is_due = now - self._saved >= _SAVE_DELAY_S
        has_chores = has_callers or is_tick or is_due or now >= dispatcher.samplers.next_look
        self._has_unsaved |= bool(finished)
        if not has_chores and dispatcher.pass_on(finished):
            return
        if is_tick:
            self._ticked = now
            dispatcher.tick()
        if has_callers or now >= dispatcher.samplers.next_look:
            dispatcher.follow_use()
        if has_callers or is_tick:
            self._load_if_changed()
        # Saved first, or a later job would take the GPUs that a follower has the first claim to.
        if dispatcher.has_freed_a_follower:
            self._save()
        dispatcher.dispatch()
        has_ended = dispatcher.has_finished_a_job
        self._has_unsaved = True
        if has_callers or has_ended or is_due or dispatcher.is_holding_back:
            self._saved = now
            self._save()
            # A job's end may have freed its followers, and a horizon must soon be taken back.
            self._has_unsaved = has_ended or dispatcher.has_a_horizon

    def _save(self) -> None:
        """Save the news and wake the clients. They hear of a failure once it has lasted."""
        try:
            has_changed = self.dispatcher.save()
        except StoreError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since >= _TROUBLE_PATIENCE_S:
                self._broadcast(TROUBLE + os.fsencode(f"{error.where}: {error.message}\n"))
            raise
        self._failing_since = None
        if has_changed:
            self._broadcast(b".")

    def _load_if_changed(self) -> None:
        """Read the store if another process has written to it.

        Ticks do this too, for a client on another host or one that died before it could call.
        """
        # The number belongs to one connection. With one thread, the store only ever has that one.
        version = self.store.database.rows("PRAGMA data_version")
        if version != self._store_version:
            self.dispatcher.load()
            self._store_version = version

    def _sleep(self, next_tick: float) -> list[socket.socket]:
        """Wait for something to do. Gives the clients that have just called."""
        wake_at = min(next_tick, self._saved + _SAVE_DELAY_S) if self._has_unsaved else next_tick
        if self.dispatcher.jobs:
            wake_at = min(wake_at, self.dispatcher.samplers.next_look)
        callers = []
        for descriptor, _ in self._poller.poll(max(0, (wake_at - time.monotonic()) * 1000 + 1)):
            if descriptor == self._signals:
                os.read(descriptor, 4096)
            elif descriptor in self.clients:
                self._poller.unregister(descriptor)
                self.clients.pop(descriptor).close()
            elif descriptor == self.listener.fileno():
                with suppress(OSError):
                    while True:
                        callers.append(self.listener.accept()[0])
        return callers

    def _greet(self, callers: list[socket.socket]) -> None:
        """Send each caller the process id, which also says that the store has been read."""
        for client in callers:
            client.setblocking(False)
            with suppress(OSError):
                client.send(f"{os.getpid()}\n".encode())
            self.clients[client.fileno()] = client
            self._poller.register(client, select.POLLIN)

    def _broadcast(self, news: bytes) -> None:
        for client in self.clients.values():
            with suppress(OSError):
                client.send(news)

    def _stop(self, *_: object) -> None:
        self.is_stopping = True


def main(state: str, lock: str, listener: str) -> None:
    """Run the queue on a state folder, with the descriptors that its starter handed down."""
    for descriptor in (lock, listener):
        os.set_inheritable(int(descriptor), False)
    processes.shed_mark()
    processes.adopt_orphans()
    store = Store(state)
    # msgspec studies a type at its first use. Now the client is still loading, and nobody waits.
    for kind in (StoredJob, Run):
        msgspec.json.Decoder(kind)
    QueueFiles(state).note_version(VERSION)
    Queue(store, socket.socket(fileno=int(listener))).serve()
    # Clients take the socket's closing for the end of the process, so the two go together.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
