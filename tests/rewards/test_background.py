import gc
import threading
from concurrent.futures import wait

import pytest

from verifier_rl.rewards.background import DaemonExecutor


def test_calls_in_turn_share_one_daemon_thread():
    with DaemonExecutor(4, "test") as pool:
        [thread] = {pool.submit(threading.current_thread).result() for _ in range(20)}
        assert thread.daemon
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
    assert not thread.is_alive()


def test_as_many_calls_run_at_once_as_there_are_workers():
    barrier = threading.Barrier(3, timeout=10)

    def meet(_):
        barrier.wait()
        return threading.current_thread()

    with DaemonExecutor(3, "test") as pool:
        assert len(set(pool.map(meet, range(9)))) == 3


def test_shutdown_cancels_waiting_calls_and_refuses_new_ones():
    started, release = threading.Event(), threading.Event()

    def hang():
        started.set()
        return release.wait(10)

    pool = DaemonExecutor(1, "test")
    running, waiting = pool.submit(hang), pool.submit(int)
    assert started.wait(10)
    pool.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    assert wait([waiting], timeout=0).done == {waiting}
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)
    release.set()
    assert running.result(10)


def test_threads_end_when_the_owner_of_the_executor_is_dropped():
    class Owner:
        def __init__(self):
            self.pool = DaemonExecutor(1, "test")

        def thread(self):
            return threading.current_thread()

    owner = Owner()
    thread = owner.pool.submit(owner.thread).result()
    del owner
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()
