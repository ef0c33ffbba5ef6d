import errno
import threading

import pytest
import torch

from rlexp.checkpoints import tensors
from rlexp.checkpoints.tensors import TensorSlice, write_parts
from rlexp.parallel.groups import SingleGroup


@pytest.mark.parametrize("failing", [0, 1])
def test_a_file_that_fails_on_any_thread_fails_the_save(tmp_path, monkeypatch, failing):
    both, lookup = threading.Barrier(2, timeout=10), tensors._Saving.lookup_object

    def on_a_full_disk(planner, index):
        both.wait()
        if index.fqn == str(failing):
            raise OSError(errno.ENOSPC, "No space left on device")
        return lookup(planner, index)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(tensors, "_VALUES_PER_FILE", 4)
    monkeypatch.setattr(tensors._Saving, "lookup_object", on_a_full_disk)
    parts = {name: TensorSlice.whole(torch.ones(4)) for name in "01"}
    with pytest.raises(OSError, match="No space left"):
        write_parts(tmp_path, parts, SingleGroup())
