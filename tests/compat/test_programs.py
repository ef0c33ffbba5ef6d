"""Programs as they were written against the released names, with the results that they had."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from rlexp.algorithms.grpo_loss import GrpoLoss
from rlexp.data.batching import deal, micro_batches, token_count
from rlexp.doctor.patient import Patient
from rlexp.parallel.meeting import Meeting
from rlexp.runtime.policy import Policy, start_policy

from rlexp.algorithms.loop import train as loop
from rlexp.cli.app import compose_config
from rlexp.data.packing import pack
from rlexp.doctor.ranks import check_replicas, check_tie
from rlexp.doctor.visit import examine
from rlexp.errors import RunError
from rlexp.parallel.collectives import sum_parts
from rlexp.parallel.groups import Alone, Imagined
from rlexp.parallel.threads import on_threads
from rlexp.run.job import run_job, start_algorithm
from rlexp.run.plan import make_plan
from rlexp.run.texts import read_texts
from rlexp.runtime.worker import Worker
from rlexp.types import Continuation, Distribution, Example, Request, Sampling, annotate
from tests import oracle
from tests.commands import read_lines, small
from tests.ranks import parse, settings, worker_spec

REQUESTS = [Request(e.prompt, (i,), 4) for i, e in enumerate(oracle.random_groups())]
SAMPLING = Sampling(Distribution(), 6, frozenset({0}))


def planned(folder, *overrides):
    config = compose_config(small(folder, *overrides))
    return make_plan(config, read_texts(config))


@contextmanager
def policy_of(plan, **options):
    with start_policy(plan.worker_spec, plan.placement, plan.generator_spec, **options) as policy:
        yield policy


@dataclass(frozen=True)
class Reinforce:
    """An Objective of the program's own."""

    distribution = Distribution()
    splits_examples = True
    weights = {"reinforce": 1}  # noqa: RUF012

    def denominators(self, examples):
        return defaultdict(lambda: sum(len(c.ids) for e in examples for c in e.continuations))

    def has_gradient(self, example):
        return any(c.advantage for c in example.continuations)

    def sums(self, examples, logprobs):
        weights = [c.advantage for e in examples for c in e.continuations for _ in c.ids]
        return {"reinforce": -(torch.tensor(weights) * logprobs.sampled).sum()}


class OwnWorker(Worker):
    def gradients(self, examples, objective):
        outcome, parts = self.trainer.gradients(examples, objective)
        sharding = self.trainer.model.sharding
        return outcome, {name: sharding.whole(name, parts) for name in sharding.catalogue}


@pytest.mark.parametrize("layout", ["dp2", "pp2"])
@pytest.mark.parametrize("objective", [Reinforce(), GrpoLoss(settings().algorithm, Distribution())])
def test_ranks_are_called_by_name_with_the_whole_batch(ranks_of, model_folder, layout, objective):
    actors, stock = ranks_of(2), oracle.stock_model(model_folder())
    actors.host(partial(OwnWorker, worker_spec(model_folder(), layout=parse(layout))))
    outcome, gradients = actors.call("gradients", oracle.random_groups(), objective)
    expected = oracle.stock_policy_gradient(stock, oracle.random_groups())
    assert sum(outcome.logprobs, ()) == pytest.approx(torch.cat(expected).tolist(), abs=1e-4)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})
    groups = Policy(actors.call).generate(REQUESTS, SAMPLING)
    alone = Worker(worker_spec(model_folder()), Alone()).generate(REQUESTS, SAMPLING)
    assert [c.ids for g in groups for c in g] == [c.ids for g in alone for c in g]


@pytest.mark.parametrize(
    "overrides",
    [
        ("algorithm=dapo", "algorithm.kl_coef=0.1", "train.minibatches=2", "sampling.top_k=9"),
        ("algorithm=dpo",),
        ("algorithm=sft",),
    ],
)
def test_a_loop_over_a_policy_trains_as_a_run_does(model_folder, tmp_path, overrides):
    plan = planned(model_folder(), "train.steps=2", *overrides)
    with policy_of(plan) as policy, start_algorithm(plan, policy, tmp_path) as algorithm:
        logs = [log for _, log in loop(algorithm, plan.config, evaluates=True)]
    run_job(plan.config, tmp_path / "run", "name")
    for log, row in zip(logs, read_lines(tmp_path / "run/metrics.jsonl"), strict=True):
        learned = {name: value for name, value in row.items() if not name.startswith(("ti", "st"))}
        assert {name: log.metrics[name] for name in learned} == pytest.approx(learned)
    assert logs[-1].metrics["train/grad_norm"] > 0
    saved = [s["completion_ids"] for s in read_lines(tmp_path / "run/samples.jsonl")]
    assert [list(s.completion_ids) for log in logs for s in log.samples] == saved


@pytest.mark.slow
def test_a_policy_refits_a_generator_of_its_own(model_folder):
    with policy_of(planned(model_folder(), "backend.colocated=false")) as policy:
        for version in (0, 1):
            policy.refit()
            groups = policy.generate(REQUESTS, SAMPLING)
            outcome = policy.train(oracle.as_examples(REQUESTS, groups), Reinforce(), 1e-2)
            assert oracle.prob_error(groups, outcome) < 1.0001
            assert policy.generators.version == groups[0][0].version == version
        assert policy.generators.generate(REQUESTS, SAMPLING) == groups
        with pytest.raises(RunError, match="a weight update was skipped"):
            policy.generate(REQUESTS, SAMPLING)


def test_the_doctor_takes_a_patient_and_a_policy(model_folder):
    class NeverStops(Patient):
        def generate(self, requests, sampling):
            return super().generate(requests, replace(sampling, stop_ids=frozenset()))

    plan = planned(model_folder())
    failed = [check.name for check in examine(plan, patient=NeverStops) if not check.passed]
    assert failed == ["generator stops"]
    with policy_of(plan, worker=Patient) as policy:
        assert check_tie(policy=policy, when="now").passed and check_replicas(policy).passed
        assert policy.ask("differentiate", oracle.random_groups(), Reinforce()) > 0


def test_a_model_runs_a_callback(model_folder):
    model, found = Worker(worker_spec(model_folder()), Alone()).trainer.model, {}

    def loss(batch, logprobs):
        found[tuple(batch.places)] = logprobs.sampled
        return logprobs.sampled.sum()

    model.run(oracle.random_groups(), Distribution(), loss, budget=30, split=False)
    assert [place for places in found for place in places] == list(range(15))
    assert len(found) > 1 and model.norm(model.take_gradients()) > 0


def test_batches_and_packs_are_lists_and_tuples():
    group = Example((1,) * 5, (Continuation((2,) * 10),) * 4)
    hands = deal([group] * 3, 1000, split=True, ranks=2)
    assert [[token_count(e) for e in hand[0].examples] for hand in hands] == [[45, 25]] * 2
    halves = [[Example(group.prompt, group.continuations[:2])]] * 2
    assert micro_batches([group], 25, split=True) == halves
    packed = pack(annotate([Example((1, 2), (Continuation((7, 8)),) * 2)], ids=[(7, 8), (9, 9)]))
    assert (packed.ids, packed.targets) == ([1, 2, 7, 9], [7, 8, 9, 9])
    assert packed.segments[-1].visible == [0, 1, 3]


def test_collectives_can_be_called_and_overridden_under_their_old_names(tmp_path):
    class Doubling(Imagined):
        def sum_(self, tensor):
            return tensor.mul_(2)

    assert sum_parts(torch.ones(1), Doubling(0, 2)) == 2
    assert on_threads(2, lambda group: group.collect(group.rank)) == [[0, 1]] * 2
    meeting = Meeting(venue=str(tmp_path / "store"), label="a", members=["us"], timeout=5)
    assert meeting.attend(0).check(["us"]) and meeting.venue == str(tmp_path / "store")
