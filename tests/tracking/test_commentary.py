from rlexp.tracking.commentary import Commentary
from rlexp.types import Sample


def test_a_steps_line_has_the_reward_parts_the_epoch_and_the_time_left(capsys):
    commentary = Commentary(100, evaluated_every=50)
    commentary.log(0, {"timing/evaluate": 30})
    parts = {"train/reward": 0.75, "train/reward/right": 0.5, "train/reward/short": 0.25}
    commentary.log(10, parts | {"timing/step": 2.0}, epoch=1.25)
    # 90 steps of 2 s and two evaluations of 30 s are left.
    assert capsys.readouterr().out.splitlines()[1] == (
        "step  10/100  reward 0.750 (right 0.500, short 0.250)  2.0s  epoch 1.25  4m 00s left"
    )


def test_a_sample_is_shown_now_and_then_as_one_line_of_text(capsys):
    sample = Sample("Why?", "So\n\x1b[2J", 1.0, (), (), (), (), 0, {})
    for step in range(1, 21):
        Commentary(20).show_sample(step, sample)
    assert capsys.readouterr().out == "  sample: 'Why?' -> 'So\\n\\x1b[2J', reward 1\n" * 3
