"""Small runs on pictures."""

from tests.commands import small, train

SIZES = "train.batch_size=2", "dataset.eval_size=2", "sampling.max_new_tokens=6"
TOWER, EVERY_SAMPLE = "model.freeze_vision=false", "logger.samples_per_step=null"
TURNS = "sampling.max_new_tokens=150", "sampling.stop=[e,t,a,o,i,n,s,r]"


def settings(folder, *overrides):
    chosen = {each.partition("=")[0] for each in overrides}
    return small(folder, *(s for s in SIZES if s.partition("=")[0] not in chosen), *overrides)


def run(folder, out, *overrides, **inputs):
    return train(out, *settings(folder, *overrides), **inputs)
