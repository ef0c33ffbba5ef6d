"""A loss's file imports the files beside it, whatever earlier runs of this process imported."""

import os
import pickle
import sys

import pytest

from rlexp.usercode.code import Code
from rlexp.usercode.sources import pin_imports

IMPORTS = {
    "a constant": ("scaling.py", "from scaling import SCALE\ndef loss(): return SCALE"),
    "a function": ("scaling.py", "from scaling import scale\ndef loss(): return scale()"),
    "when called": ("scaling.py", "def loss():\n import scaling\n return scaling.SCALE"),
    "a package": ("kit/scaling.py", "from kit import scaling\ndef loss(): return scaling.SCALE"),
}


def load(folder, scale, helper, text, named=None):
    (folder / helper).parent.mkdir(parents=True, exist_ok=True)
    (folder / helper).write_text(f"SCALE = {scale}\ndef scale(): return SCALE")
    os.utime(folder / helper, (0, 0))  # Cached bytecode cannot tell the versions apart.
    (folder / "mine.py").write_text(text)
    source = named or folder / "mine.py"
    return Code.named("algorithm.custom_loss", f"{source}:loss").read().load_by_value()


@pytest.mark.parametrize("how", IMPORTS)
@pytest.mark.parametrize("second", ["another_folder", "first"])
def test_each_run_gets_its_own_helper(tmp_path, how, second, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    pin_imports({})  # What other code has pinned changes nothing.
    path, finders = list(sys.path), list(sys.meta_path)
    losses = [load(tmp_path / "first", 1, *IMPORTS[how]), load(tmp_path / second, 2, *IMPORTS[how])]
    on_ranks = [pickle.loads(pickle.dumps(loss)) for loss in losses]
    assert [loss() for loss in (*losses, *on_ranks)] == [1, 2, 1, 2]
    assert (sys.path, sys.meta_path) == (path, finders)
    assert not {"mine", "scaling", "kit"} & sys.modules.keys()


def test_a_helper_is_run_once_for_all_the_copies_of_a_loss(tmp_path):
    text = "def loss():\n import scaling\n scaling.SCALE += 1\n return scaling.SCALE"
    sent = pickle.dumps(load(tmp_path, 0, "scaling.py", text))
    assert [pickle.loads(sent)() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("how", IMPORTS)
def test_a_loss_named_by_its_module_follows_an_edit(tmp_path, how, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    losses = [load(tmp_path, scale, *IMPORTS[how], named="mine") for scale in (1, 2)]
    on_ranks = [pickle.loads(pickle.dumps(loss)) for loss in losses]
    assert [loss() for loss in (*losses, *on_ranks)] == [1, 2, 1, 2]
