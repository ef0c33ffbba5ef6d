import threading
import time
from concurrent.futures import CancelledError

import pytest

from rlexp.process.background import Lane, close_lanes, leave_if_closed


def test_closing_ends_the_work_that_runs_and_drops_the_rest():
    lane, started = Lane(), threading.Event()

    def endless():
        while True:
            started.set()
            leave_if_closed()
            time.sleep(0.01)

    running, waiting = lane.submit(endless), lane.submit(lambda: pytest.fail("It was dropped."))
    started.wait()
    close_lanes(lane)
    assert isinstance(running.exception(timeout=0), CancelledError) and waiting.cancelled()
    leave_if_closed()  # Other threads go on.
