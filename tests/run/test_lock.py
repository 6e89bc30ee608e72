import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from etils import epath

from paxlite.errors import InputError, RunError
from paxlite.run import lock
from tests import runs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    return epath.Path(tmp_path)


def test_a_live_run_keeps_out_training_but_not_reading_and_a_dead_one_neither(paxlite, light_copy):
    with runs.started(runs.light(light_copy, MAX_STEPS=11), f"{runs.STEP}:1:hang") as process:
        runs.wait_for(lambda: "MAX_STEPS = 11" in (light_copy / "config.gin").read_text(), process)
        status, _, log = paxlite(*runs.light(light_copy))
        assert (status, f"process {process.pid} on" in log) == (2, True)
        assert paxlite("eval", *runs.light(light_copy))[0] == 0
    status, _, log = paxlite(*runs.light(light_copy))
    assert (status, "Waiting" in log) == (0, False)
    assert not list(light_copy.glob("lock-*"))


def test_another_hosts_lock_holds_while_it_is_renewed(folder, monkeypatch):
    held = lock.Lock(folder)
    main = threading.current_thread()
    monkeypatch.setattr(lock, "_machine", lambda: str(threading.current_thread() is main))
    with pytest.raises(InputError, match="is training in"):
        lock.Lock(folder)
    held.check()
    held.release()


def test_another_hosts_lock_gives_way_when_its_lease_runs_out(folder):
    renewed = time.time()
    holder = {"host": "far", "machine": "far", "pid": 1, "started": 0, "renewed": renewed}
    (folder / "lock-far.json").write_text(json.dumps(holder))
    lock.Lock(folder).release()
    assert time.time() >= renewed + lock.LEASE_SECONDS - 0.1
    assert not list(folder.iterdir())


def test_a_run_whose_lock_was_taken_does_not_go_on(folder):
    held = lock.Lock(folder)
    held.path.unlink()
    with pytest.raises(RunError, match="lost its lock"):
        held.check()
    held.release()


def test_of_runs_that_start_together_one_goes_on(folder, monkeypatch):
    """Each writes its lock before any looks for the others', which is the worst case."""
    together, waited, look = threading.Barrier(6), threading.local(), lock.Lock._others

    def look_together(self):
        if vars(waited).setdefault("looks", 0):
            return look(self)
        waited.looks += 1
        together.wait()
        others = look(self)
        together.wait()
        return others

    pauses = iter(range(1000))  # The random pauses are far apart, as they nearly always are.
    monkeypatch.setattr(lock.random, "uniform", lambda *range: 0.2 + 0.2 * (next(pauses) % 6))
    monkeypatch.setattr(lock.Lock, "_others", look_together)
    with ThreadPoolExecutor(6) as pool:
        attempts = [pool.submit(lock.Lock, folder) for _ in range(6)]
    (winner,) = (attempt.result() for attempt in attempts if not attempt.exception())
    assert sum(isinstance(attempt.exception(), InputError) for attempt in attempts) == 5
    winner.check()
    winner.release()


@pytest.mark.parametrize("content", ["{}", "[]", "null", '{"host": "a", "pid": "b"}', '{"ho'])
def test_a_lock_with_no_holder_in_it_is_cleared(folder, content):
    (folder / "lock-torn.json").write_text(content)
    lock.Lock(folder).release()
    assert not list(folder.iterdir())
