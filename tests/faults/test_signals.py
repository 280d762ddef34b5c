"""A handler that closes the Writer, at any line of add, step or commit, leaves every acknowledged episode."""

import itertools
import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress

import pytest
from faults.fault_data import SCALE, add, episode_of, keys_of, leftovers, length_of, write

import rolloutstore as rs
from rolloutstore.writing import compaction
from rolloutstore.writing.transaction import transaction


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@contextmanager
def at_line(wanted, action):
    """Runs the action before the package's line of that count. Yields a counter of the lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "rolloutstore" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line" and next(lines) == wanted:
            action()
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def act(writer, acknowledged):
    add(writer, 1)
    acknowledged.append(1)
    columns, extras = episode_of(4)
    with writer.episode(**extras) as episode:
        for t in range(length_of(4)):
            episode.step({name: rows[t] for name, rows in columns.items()})
        episode.end(obs=columns["obs"][-1])
    acknowledged.append(4)
    writer.commit()


@pytest.mark.parametrize("ending", ["dies at once", "raises", "returns"])
def test_sigterm_at_any_line(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(compaction, "FAN_IN", 2)  # so that the commit merges too
    start, stride = write(tmp_path / "start", [[0]]), max(1, 197 // SCALE)
    for line in itertools.count(len(ending), stride):
        path, acknowledged, found = shutil.copytree(start, tmp_path / "s"), [0], []
        writer = rs.Writer(path)

        def handler(*_, writer=writer, found=found, path=path, acknowledged=acknowledged):
            writer.close()
            if ending == "dies at once":
                found.append((keys_of(rs.open(path)), list(acknowledged)))
            if ending != "returns":
                raise SystemExit

        with (
            handling(signal.SIGTERM, handler),
            suppress(SystemExit, rs.ArgumentError, rs.StorageError),  # the last two from going on after the close
            at_line(line, lambda: signal.raise_signal(signal.SIGTERM)) as lines,
        ):
            act(writer, acknowledged)
        writer.close()
        for stored, wanted in (*found, (keys_of(rs.open(path)), acknowledged)):
            assert stored[: len(wanted)] == wanted and stored == [0, 1, 4][: len(stored)], line
        rs.open(path).verify()
        shutil.rmtree(path)
        if next(lines) <= line:
            break
    print(f"{line // stride} moments")
    assert line > 1000


def test_a_close_from_within_add_waits_for_it(tmp_path):
    """As from a timer's handler, which is not held back."""
    with rs.Writer(tmp_path / "s") as writer:
        add(writer, 0)
        with at_line(200, writer.close):
            add(writer, 1)
        assert keys_of(rs.open(tmp_path / "s")) == [0, 1] and not leftovers(tmp_path / "s")
        with pytest.raises(rs.ArgumentError, match="closed"):
            add(writer, 2)


def test_a_handler_waits_for_another_change_of_its_own_thread(tmp_path):
    path = write(tmp_path / "s", [[0]])
    add(writer := rs.Writer(path), 1)
    with handling(signal.SIGTERM, lambda *_: writer.close()), transaction(path) as change:
        signal.raise_signal(signal.SIGTERM)
        change.update(attrs={"day": 2})
        with pytest.raises(rs.StorageError, match="in the middle of another"):
            rs.Writer(path)
    assert (keys_of(rs.open(path)), rs.open(path).attrs) == ([0, 1], {"day": 2})


@pytest.mark.skipif(os.name == "nt", reason="it has no timers")
def test_timers_and_ctrl_c_still_interrupt(tmp_path):
    def time_out(*_):
        raise TimeoutError

    with rs.Writer(tmp_path / "s") as writer, handling(signal.SIGALRM, time_out):
        for number, error in ((signal.SIGALRM, TimeoutError), (signal.SIGINT, KeyboardInterrupt)):
            with (
                handling(signal.SIGINT, signal.default_int_handler),
                pytest.raises(error),
                at_line(200, lambda number=number: signal.raise_signal(number)),
            ):
                add(writer, 0)
        add(writer, 1)
    assert keys_of(rs.open(tmp_path / "s")) == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_ctrl_c_at_any_line_of_locking_leaves_no_lock(tmp_path):
    """A child that was forked without Python's knowledge has the lock's file too, so closing is not enough."""
    path = write(tmp_path / "s", [[0]])
    for moment in itertools.count():
        lines, copies = itertools.count(), []

        def interrupt(frame, event, _, moment=moment, lines=lines, copies=copies):
            if not frame.f_code.co_filename.endswith("platform.py") or frame.f_code.co_name not in ("acquire", "_lock"):
                return None
            if event in ("line", "return") and next(lines) == moment:
                copies.append(os.dup(frame.f_locals.get("descriptor") or frame.f_locals["self"]._descriptor))
                raise KeyboardInterrupt
            return interrupt

        store = rs.open(path)
        sys.settrace(interrupt)
        try:
            store.set_attrs(moment=moment)
            break
        except KeyboardInterrupt:
            sys.settrace(None)
            with open(path / "store.lock", "w") as file:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            os.close(*copies)
        finally:
            sys.settrace(None)
    assert moment > 5
