import fcntl
import os
import threading
from pathlib import Path

import pytest

from ray_msched.errors import Error
from ray_msched.runtime import device_lock
from tests.runtime.programs import eventually, start_python


def enter(manager, log, name):
    def run():
        with manager:
            log.append(name)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def a_timer_is_waiting(lock):
    with open(f"{lock.stem}.gate") as gate:
        try:
            fcntl.flock(gate, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_work_shares_and_a_waiting_timer_goes_before_new_work():
    lock, log = device_lock(), []
    with lock.shared():
        enter(lock.shared(), log, "beside").join(20)
        timer = enter(lock.exclusive(), log, "timer")
        eventually(lambda: a_timer_is_waiting(lock))
        late = enter(lock.shared(), log, "late")
        late.join(0.1)
        with lock.shared():  # nesting must not queue behind the timer
            assert log == ["beside"]
    timer.join(20)
    late.join(20)
    assert log == ["beside", "timer", "late"]


def test_timers_exclude_each_other_but_not_on_another_device():
    log = []
    with device_lock().exclusive(), device_lock().exclusive(), device_lock().shared():
        second = enter(device_lock().exclusive(), log, "second")
        enter(device_lock("cuda:0").exclusive(), log, "other device").join(20)
        second.join(0.1)
        assert log == ["other device"]
    second.join(20)
    assert log[1:] == ["second"]
    with device_lock().shared(), pytest.raises(RuntimeError, match="itself"), device_lock().exclusive():
        pass


def test_it_dies_with_its_holder_though_a_forked_child_lives():
    script = """
    import os, time
    from ray_msched.runtime import device_lock
    with device_lock().exclusive():
        if os.fork() == 0:
            print(os.getpid(), flush=True)
        time.sleep(60)
    """
    log = []
    with start_python(script) as holder:
        child = int(holder.stdout.readline())
        waiter = enter(device_lock().exclusive(), log, "waiter")
        waiter.join(0.1)
        before = list(log)
        holder.kill()
    waiter.join(20)
    os.kill(child, 9)
    assert (before, log) == ([], ["waiter"])


def test_every_user_finds_and_may_open_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_MSCHED_LOCK_DIR", str(tmp_path))
    umask = os.umask(0o077)
    try:
        with device_lock().shared():
            assert [path.stat().st_mode & 0o444 for path in tmp_path.iterdir()] == [0o444] * 2
    finally:
        os.umask(umask)
    monkeypatch.setenv("RAY_MSCHED_LOCK_DIR", str(next(tmp_path.iterdir())))
    with pytest.raises(Error, match="RAY_MSCHED_LOCK_DIR"), device_lock().shared():
        pass
    monkeypatch.delenv("RAY_MSCHED_LOCK_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert device_lock().stem.parent == Path("/tmp")
