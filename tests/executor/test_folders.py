"""The letters, the private folder and the relay, without a scheduler."""

import io
import marshal
import os
import subprocess
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulane.client.executor import links
from gpulane.client.executor.far import wire
from gpulane.client.executor.far.wire import Letter
from gpulane.client.executor.workers import PoolWorker
from gpulane.transport.shell import Transport
from testbed.install import micromamba
from tests.harness import PATIENCE_S, until

BOOT = Path(wire.__file__).with_name("boot.py")
NUMBERS = st.integers(0, 2**64 - 1)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@given(st.builds(Letter, st.integers(0, 9), NUMBERS, NUMBERS, st.binary()), st.integers(1, 29))
def test_a_letter_arrives_whole_or_not_at_all(letter, missing):
    reader, writer = os.pipe()
    wire.send(writer, letter)
    os.close(writer)
    with open(reader, "rb") as pipe:
        sent = pipe.read()
    assert wire.receive(io.BytesIO(sent + b"more")) == letter
    assert wire.receive(io.BytesIO(sent[:-missing])) is None
    assert wire.receive(io.BytesIO(b"a banner\n" + sent)) is None


def share(folder):
    folder.chmod(0o770)


def link(folder):
    folder.symlink_to(folder.rename(folder.with_name("elsewhere")))


def give_away(folder):
    os.chown(folder, 1234, 1234)


def give_kit_away(folder):
    os.chown(folder / "kit", 1234, 1234)


@pytest.mark.parametrize(
    "spoil",
    [
        None,
        share,
        link,
        *(pytest.param(each, marks=as_root) for each in (give_away, give_kit_away)),
    ],
)
def test_neither_side_reads_from_a_folder_that_is_not_private(tmp_path, spoil):
    folder = tmp_path / "folder"
    folder.mkdir(0o700)
    code = compile("print('loaded'); raise SystemExit", "kit", "exec")
    (folder / "kit").write_bytes(marshal.dumps(([("kit", code, True)], {})))
    words = [sys.executable, "-I", BOOT, sys.implementation.cache_tag, "shared", "1", "9", folder]
    if spoil:
        spoil(folder)
        with pytest.raises(OSError):
            wire.make_private(str(folder)).get("kit")
    worker = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (worker.returncode, worker.stdout) == ((1, "") if spoil else (0, "loaded\n"))


@pytest.mark.parametrize("version", ["own", pytest.param("3.6", marks=pytest.mark.testbed)])
def test_a_relay_passes_letters_both_ways_and_leaves_nothing(tmp_path, monkeypatch, version):
    if version == "3.6":
        python = micromamba("python-3.6", "python=3.6") / "bin/python"
        monkeypatch.setattr(sys, "executable", str(python))
    path, heard = tmp_path / "a $spool" / "it's", SimpleQueue()
    relay = links.RelayLink(
        lambda: (links.line_to_folder(Transport(), str(path), 60), b""), b"the kit", heard.put
    )
    folder = wire.make_private(relay.folder)
    relay.send(Letter(wire.CALL, 7, 1, b"call" * 100_000))
    folder.post(result := Letter(wire.RESULT, 7, 1, b"result" * 100_000))
    assert relay.settle() and heard.get_nowait() == result and heard.empty()
    assert (folder.get("kit"), folder.get(f"7.1.{wire.CALL}")) == (b"the kit", b"call" * 100_000)
    assert folder.silence_s() < 60
    relay.close()
    until(lambda: not path.exists())


def test_a_call_is_not_handed_on_if_an_outage_may_have_lost_word_of_its_start(tmp_path):
    relay = links.RelayLink(
        lambda: (links.line_to_folder(Transport(), str(tmp_path / "folder"), 60), b""), b"", print
    )
    jobs = SimpleNamespace(way="shared", orders={"patience": 600})
    worker = PoolWorker(SimpleNamespace(jobs=jobs, lock=threading.RLock(), is_aborted=False), 1)
    worker._is_over, before = True, relay.openings
    assert worker._answer_through_relay(relay, before) == (None, False)
    relay._outbox.put(None)  # which ends the relay, and its folder with it
    until(lambda: relay.openings > before)
    assert worker._answer_through_relay(relay, before) == (None, True)
    relay.close()
