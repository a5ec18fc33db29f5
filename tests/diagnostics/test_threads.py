"""Reading the stacks of other threads, during which Python 3.11 must not collect garbage."""

import _thread
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import rankmesh as rm
from rankmesh import _native
from rankmesh.diagnostics.threads import all_blocked, stack_of


def find_site(comm):
    """In a thread with none of the program's frames, it looks at the main thread's."""
    with ThreadPoolExecutor() as pool:
        assert b"test_threads.py" in pool.submit(_native.find_site).result()[0]


def look_for_deadlock(comm):
    all_blocked([threading.get_ident()])


def sample(comm):
    comm._engine.job.watch.post_sample()


@pytest.mark.parametrize("read", [find_site, look_for_deadlock, sample])
def test_a_finalizer_may_start_a_thread(read):
    """That takes a lock which `sys._current_frames` holds."""

    def main(comm):
        read(comm)  # Its imports would start thousands of threads.
        end = threading.Event()
        for _ in range(8):  # Their frames have no objects yet, and making some starts a collection.
            threading.Thread(target=end.wait).start()
        gc.callbacks.append(lambda phase, info: _thread.start_new_thread(int, ()))
        gc.set_threshold(1)
        try:
            read(comm)
        finally:
            gc.callbacks.clear()
            end.set()
        return gc.isenabled()

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    assert rm.launch(main, 1) == [True]


def test_the_collector_stays_off_if_the_program_has_turned_it_off():
    gc.disable()
    try:
        assert next(stack_of(threading.get_ident()))
        assert not gc.isenabled()
    finally:
        gc.enable()
