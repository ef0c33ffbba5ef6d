import pytest
import torch

from rlexp.parallel.cuts import HeadShare
from rlexp.parallel.threads import on_threads


def test_nine_heads_are_cut_whole():
    shares = [HeadShare.of(9, 3, rank, 4) for rank in range(4)]
    assert [list(s.query.held) for s in shares] == [[0, 1, 2], [3, 4], [5, 6], [7, 8]]
    assert [list(s.key_value.held) for s in shares] == [[0], [1], [1, 2], [2]]
    assert [s.padding for s in shares] == [(0, 0), (0, 0), (2, 2), (0, 0)]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (4, 1), (28, 4), (8, 8), (14, 2)])
def test_each_kv_head_has_one_owner_and_is_held_wherever_it_is_read(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shares = [HeadShare.of(heads, kv_heads, rank, ranks) for rank in range(ranks)]
        assert [head for s in shares for head in s.key_value.owned] == list(range(kv_heads))
        copies = sum(len(s.key_value.held) for s in shares)
        for share in shares:
            read = {head // (heads // kv_heads) for head in share.query.held}
            assert read == set(share.key_value.held)
            assert share.key_value.overlaps == (copies > kv_heads)


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_failing_thread_rank_raises_its_own_error_and_hangs_no_other(in_turn):
    def work(group):
        if group.rank == 1:
            raise ValueError("mine")
        group.all_gather(torch.zeros(1))

    with pytest.raises(ValueError, match="mine"):
        on_threads(3, work, in_turn=in_turn)
