"""Episodes' tokens in the generator and in the trainer, against stock transformers."""

import numpy as np
import pytest

from rlexp.rollouts.mismatch import batch_mismatch
from rlexp.types import Distribution
from tests.episodes.parity import PROMPTS, WARM, check_against_stock
from tests.episodes.playing import interleaved
from tests.generation.sampling import feeds_of
from tests.ranks import Rig, parse, worker_spec


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "gemma4",
        "gpt2",
        "deepseek_v3",
        "gpt_oss",
        "qwen3_next",
        "nemotron_h",
        "mamba",
    ],
)
def test_three_turns_have_stocks_loss_and_gradient_on_the_joined_ids(model_folder, family):
    rig = Rig.alone(worker_spec(model_folder(family), packed=family != "mamba"))
    check_against_stock(rig, model_folder(family))


@pytest.mark.parametrize("layout", ["tp2", "dp2", "cp2", "pp2", "dp2 tp2", "pp2 cp2"])
def test_they_do_under_every_layout(ranks_of, model_folder, layout):
    spec = worker_spec(model_folder("qwen2"), layout=parse(layout))
    check_against_stock(Rig.on(ranks_of(parse(layout).ranks), spec), model_folder("qwen2"))


@pytest.mark.parametrize("limit", ["max_sequences=256", "max_sequences=4", "cache_tokens=150"])
def test_under_exact_numerics_both_sides_have_the_same_bits_whatever_waits(model_folder, limit):
    rig = Rig.alone(worker_spec(model_folder("gemma2"), f"backend.{limit}", exact=True))
    batch = interleaved(rig, PROMPTS, cut := Distribution(0.8, top_k=20))
    scored = rig.clients.trainer.logprobs(batch, cut)
    assert np.array_equal(scored, batch.generator_logprobs) and scored[batch.loss_mask].all()
    assert batch_mismatch(batch, scored)["token_mult_prob_error"] == 1


def test_no_token_is_fed_twice_and_observations_get_no_logits(model_folder):
    rig, rows = Rig.alone(worker_spec(model_folder(), "train.micro_batch_tokens=999")), []
    feeds = feeds_of(rig)
    batch = interleaved(rig, PROMPTS[:1], WARM)
    once = len(PROMPTS[0]) + sum(batch.lengths - 1)
    assert sum(feeds) == once

    feeds.clear()
    rig.model.module.lm_head.register_forward_hook(lambda _, a, out: rows.append(out.shape[-2]))
    rig.clients.trainer.logprobs(batch, WARM)
    assert sum(feeds) <= once and sum(rows) == batch.loss_mask.sum()
