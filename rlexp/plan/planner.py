"""Everything about a run that can be checked and settled before a weight is loaded.

`_plan` goes through the stages from top to bottom. `plan_training` and `plan_evaluation` add what
is their own, and `plan_rows` takes only the stages that lead to tokens.
"""

import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.chat.encoding import Reader
from rlexp.checkpoints.folder import MODEL, Checkpoint
from rlexp.checkpoints.source import SourceRecord, check_base
from rlexp.config.keys import keys_with
from rlexp.config.limits import check_evaluation_size
from rlexp.config.mix import is_graded
from rlexp.config.schema import Config, NoAdapter, Trait
from rlexp.datasets.corpus import Corpus
from rlexp.datasets.dataset import ALL_ROWS, Dataset
from rlexp.datasets.fingerprints import rows_hash
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.generation.weight_sync.receiver import GeneratorSpec
from rlexp.modeling.four_bit import FourBitSpec
from rlexp.modeling.lora.adapter import AdapterSpec
from rlexp.modeling.source import ModelSource, fetch_weights, silence_libraries
from rlexp.plan.adapters import resumed_adapter, saved_adapter, with_peft_folder
from rlexp.plan.copied_run import check_copies
from rlexp.plan.evaluation import warn_of_edited_reward, warn_of_other_task, with_source_model
from rlexp.plan.generator import counts_kept, generator_dtype, generator_model
from rlexp.plan.hardware import check_fit, compute_dtype, find_nodes, pick_device, place
from rlexp.plan.memory.checks import check_memory, scorer_bytes
from rlexp.plan.models import Model, plan_reference, policy_spec
from rlexp.plan.resume import start_in_checkpoint
from rlexp.plan.reward_models import RewardSource, check_lengths, open_reward_models
from rlexp.plan.rows import benchmark_recipes, reward_recipe
from rlexp.plan.starting_weights import find_starting_model
from rlexp.plan.tokenising import row_counts, tokenise_rows
from rlexp.plan.tokenizers import open_models
from rlexp.plan.vision import PictureNeed
from rlexp.rewards.recipe import ModelName, Recipe
from rlexp.rollouts.mismatch import error_threshold
from rlexp.runtime.placement import Placement
from rlexp.runtime.reward_client import RewardSpec
from rlexp.runtime.worker import WorkerSpec
from rlexp.usercode.code import Code
from rlexp.usercode.functions import NOTHING, Supplied, UserFunction
from rlexp.usercode.sources import MAX_FILES, digest_of


@dataclass(frozen=True)
class Plan:
    config: Config
    placement: Placement
    policy: Model
    reference: Model | None
    corpus: Corpus
    dataset: Dataset[Any]
    reward: Recipe | None  # if the algorithm samples completions, and has them graded
    reward_models: Mapping[ModelName, RewardSource]
    environment: EnvironmentSpec | None
    started: datetime  # the run's first start, at which its template's clock stands
    first_step: int = 1
    benchmark_rewards: Mapping[str, Recipe] = field(default_factory=dict)  # by name
    functions: Mapping[str, UserFunction] = field(default_factory=dict)  # by `custom_` setting
    origin: Checkpoint | None = None  # whose weights the run starts from, until they are exported
    weights: Checkpoint | None = None  # to score in place of the model's own
    notes: list[str] = field(default_factory=list)  # warnings, for when the run starts
    row_notes: list[str] = field(default_factory=list)  # those of them that go with the dataset
    fingerprints: dict[str, str] = field(default_factory=dict)  # of what the settings only name
    serves: bool = False  # whether it is for `rlexp serve`
    cwd: Path = field(default_factory=Path.cwd)  # where the settings' relative paths start

    @cached_property
    def rows(self) -> dict[str, Any]:
        return row_counts(self.corpus, self.dataset)

    @property
    def sources(self) -> dict[str, bytes]:
        """The files of the user's code."""
        users = self.reward, *self.benchmark_rewards.values(), self.environment
        owners = (each.sources for each in users if each)
        return dict(ChainMap(_sources_of(self.functions), *map(dict, owners)))

    @property
    def takes_requests(self) -> bool:
        """Whether prompts and stop strings come through the endpoint, and so are not known."""
        return self.serves or bool(self.config.environment.agent)

    @property
    def error_threshold(self) -> float:
        dtype = self.policy.spec.dtype
        return error_threshold(dtype, generator_dtype(self.config, dtype))

    @property
    def in_16_bits(self) -> bool:
        return self.error_threshold > error_threshold("float32")

    @property
    def worker_spec(self) -> WorkerSpec:
        reference = self.reference.spec if self.reference else None
        config = self.config
        return WorkerSpec(
            self.policy.spec,
            reference,
            config.train,
            config.backend,
            config.parallelism,
            self.placement.device,
        )

    @property
    def other_model(self) -> Model | None:
        """The reference or teacher, unless that is the policy's own start."""
        return None if self.reference is self.policy else self.reference

    @property
    def reward_spec(self) -> RewardSpec | None:
        if not (models := tuple(each.spec for each in self.reward_models.values())):
            return None
        tokens = self.config.train.most_pass_tokens
        return RewardSpec(models, self.placement.device, tokens, self.policy.spec.exact)

    @property
    def generator_spec(self) -> GeneratorSpec | None:
        if self.placement.generator is None:
            return None
        config, spec = self.config, self.policy.spec
        longest = max(len(problem.ids) for problem in self.dataset.rows())
        longest += config.sampling.max_new_tokens
        if self.takes_requests:
            longest = self.policy.reader.max_length
        elif config.environment.has_class:  # Its reset may add to a prompt.
            longest = min(longest + config.environment.max_output, self.policy.reader.max_length)
        return GeneratorSpec(
            generator_model(config, self.policy.source.config, spec, self.placement.generator),
            config.backend,
            self.placement.device,
            config.train.most_pass_tokens,
            longest,
            stops_on_text=bool(config.sampling.stop_strings) or self.takes_requests,
            counts_kept=counts_kept(config, self.placement.device),
            # Who shares a batch changes fast kernels' last bits, and a synchronous run must repeat.
            on_demand=self.placement.overlaps or spec.exact,
        )


def plan_training(
    config: Config,
    corpus: Corpus,
    supplied: Supplied = NOTHING,
    start: Checkpoint | None = None,
    started: datetime | None = None,
    encoded: dict[int, Any] | None = None,
) -> Plan:
    """Plans a training run. The plan's config has `train.epochs` worked out into `train.steps`."""
    silence_libraries()
    with console.held_warnings() as notes:
        model = find_starting_model(config, start)
        config, functions = model.config, _load_functions(config, supplied)
        rows = reachable_rows(config, start)
        given: dict[str, Any] = {"source": model.source, "adapter": resumed_adapter(start, config)}
        given["pictures"] = PictureNeed.of(config, corpus, start)
        plan = _plan(config, corpus, supplied, rows, started, encoded, saved=start, **given)
        _warn_of_unknown_date(plan, start)
    if config.train.epochs:
        steps = _steps_of_epochs(config, len(plan.dataset.train), start)
        config = replace(config, train=replace(config.train, steps=steps))
    fingerprints = {"train": rows_hash(corpus.train)} | plan.fingerprints
    if code := _sources_of(functions):
        fingerprints["custom_code"] = digest_of(code)
    return replace(
        plan,
        config=config,
        first_step=start.manifest.step + 1 if start else 1,
        functions=functions,
        origin=model.origin,
        notes=notes,
        fingerprints=fingerprints,
    )


def plan_like(plan: Plan, config: Config, encoded: dict[int, Any]) -> Plan:
    """Returns the plan of a run that differs from this one's only in its seed and its updates.

    It keeps the code and the rows as they were read. `encoded` has the tokens known so far.
    """
    names = (key.removeprefix("train.") for key in keys_with(Trait.UPDATE))
    train = replace(plan.config.train, **{name: getattr(config.train, name) for name in names})
    config, policy = replace(plan.config, seed=config.seed, train=train), plan.policy
    if (adapter := policy.spec.adapter) and not adapter.path:
        policy = replace(
            policy, spec=replace(policy.spec, adapter=replace(adapter, seed=config.seed))
        )
    reference = policy if plan.reference is plan.policy else plan.reference
    rewards, rows = _by_source(plan.reward, plan.benchmark_rewards), reachable_rows(config)
    with console.held_warnings() as row_notes:
        dataset = tokenise_rows(config, plan.corpus, policy, reference, rewards, rows, encoded)
        check_lengths(config, plan.reward_models.values(), dataset)
    notes = [note for note in plan.notes if note not in (*plan.row_notes, *row_notes)] + row_notes
    changed = replace(plan, config=config, policy=policy, reference=reference, dataset=dataset)
    return replace(changed, notes=notes, row_notes=row_notes)


def plan_evaluation(
    config: Config,
    corpus: Corpus,
    supplied: Supplied = NOTHING,
    started: datetime | None = None,
    encoded: dict[int, Any] | None = None,
    *,
    generates: bool = False,
    serves: bool = False,
) -> Plan:
    """Plans the scoring of a model, or of the checkpoint that `model.name` stands for.

    A plan that `generates` has all training rows tokenised, and needs no held-out ones.
    """
    silence_libraries()
    with console.held_warnings() as notes:
        config, weights = with_source_model(config)
        if weights and not serves:
            warn_of_other_task(config, weights)
        if weights:
            adapter, config = saved_adapter(weights, config), replace(config, adapter=NoAdapter())
        else:
            adapter, config = None, with_peft_folder(config, trains=False)
        started = start_in_checkpoint(weights) or started  # It gets the prompts that it trained on.
        plan = _plan(
            config,
            corpus,
            supplied,
            ALL_ROWS * generates,
            started,
            encoded,
            pictures=PictureNeed.of(config, corpus, weights, serves=serves),
            saved=weights,
            adapter=adapter,
            generates=generates,
        )
        if weights:
            warn_of_edited_reward(config, weights, plan.fingerprints)
    policy, scorers = plan.policy, scorer_bytes(plan)
    check_memory(policy.source.config, policy.spec, plan.placement, trains=False, scorers=scorers)
    if weights and adapter:
        base = fetch_weights(policy.source.name, policy.source.revision)
        check_base(SourceRecord.read(weights.path / MODEL), base)
    if not (plan.dataset.held_out or generates):
        reasons = "; ".join(filter(None, map(str, (corpus.skipped, plan.dataset.skipped))))
        raise UsageError(f"No row can be scored: {reasons}.")
    return replace(plan, weights=weights, notes=notes, serves=serves)


def plan_rows(config: Config, corpus: Corpus, rows: int) -> tuple[Reader, Dataset[Any]]:
    """Tokenises rows as a run would, with no need of weights or hardware."""
    silence_libraries()
    model, now = find_starting_model(config, trains=False), datetime.now().astimezone()
    pictures = PictureNeed.of(config, corpus)
    policy, reference = open_models(
        model.config, now, model.source, needs_weights=False, pictures=pictures
    )
    reward = reward_recipe(config) if is_graded(config) else None
    rewards = _by_source(reward, benchmark_recipes(config))
    return policy.reader, tokenise_rows(config, corpus, policy, reference, rewards, rows)


def reachable_rows(config: Config, start: Checkpoint | None = None) -> int:
    """Returns the most rows that a run can draw, counted from its first step."""
    train = config.train
    if train.epochs:
        return ALL_ROWS
    done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
    in_flight = start.manifest.in_flight if start else ()
    drawn += sum(len(each.token_hashes) for each in in_flight)
    ahead = train.steps - done + train.staleness + sum(not each.token_hashes for each in in_flight)
    return drawn + ahead * config.most_rows_per_step


def _plan(
    config: Config,
    corpus: Corpus,
    supplied: Supplied,
    rows: int,
    started: datetime | None,
    encoded: dict[int, Any] | None,
    *,
    pictures: PictureNeed,
    source: ModelSource | None = None,
    saved: Checkpoint | None = None,
    adapter: AdapterSpec | None = None,
    generates: bool = False,
) -> Plan:
    """Runs the stages. `source` replaces `model.name`, and `adapter` is that of the `saved`."""
    check_evaluation_size(config, len(corpus.held_out))
    started = started or datetime.now().astimezone()

    # The models' configs and tokenizers. A penalty's reference takes no part in an evaluation.
    wanted = config.algorithm.needs.reference
    is_idle = config.only_evaluates and wanted and wanted.per_token and not wanted.in_evaluation
    opened, other = open_models(
        config, started, source, with_reference=not is_idle, pictures=pictures
    )

    # How they are cut, and where their ranks go.
    nodes, model = find_nodes(config), opened.source.config
    device = pick_device(config, nodes)
    dtype = compute_dtype(config, device)
    is_whole = bool(saved and not saved.manifest.adapter)
    name, vision = opened.source.name, opened.source.vision
    spec = policy_spec(config, name, model, dtype, vision, has_trained_weights=is_whole)
    if saved and saved.manifest.four_bit:
        spec = replace(spec, four_bit=FourBitSpec.from_record(saved.manifest.four_bit))
    policy = Model(opened.source, opened.reader, replace(spec, adapter=adapter or spec.adapter))
    placement = place(config, model, policy.spec, device, nodes[0].cpus)
    check_fit(placement, nodes, is_alone=config.cluster.parallel_jobs == 1)
    check_memory(model, policy.spec, placement, trains=False)
    reference = plan_reference(config, policy, other)

    # What grades the completions, and what answers the turns.
    reward = reward_recipe(config, supplied, generates=generates) if is_graded(config) else None
    if reward and len(reward.sources) >= MAX_FILES:
        console.warn(f"Only the first {MAX_FILES} files that the reward imports are recorded.")
    of_benchmarks = benchmark_recipes(config, supplied)
    scorers = open_reward_models(config, spec.dtype, started)
    is_episodic = config.environment.is_used
    environment = EnvironmentSpec.of(config.environment, supplied) if is_episodic else None

    # The rows as tokens.
    rewards = _by_source(reward, of_benchmarks)
    with console.held_warnings() as row_notes:
        dataset = tokenise_rows(config, corpus, policy, reference, rewards, rows, encoded)
    for note in row_notes:
        console.warn(note)
    check_lengths(config, scorers.values(), dataset)

    plan = Plan(
        config, placement, policy, reference, corpus, dataset, reward, scorers, environment, started
    )
    plan = replace(
        plan, benchmark_rewards=of_benchmarks, row_notes=row_notes, fingerprints=_fingerprints(plan)
    )
    check_copies(plan.sources)
    return plan


def _by_source(reward: Recipe | None, of_benchmarks: Mapping[str, Recipe]) -> dict[str, Recipe]:
    own = (dict(reward.mix) or {"": reward}) if reward else {}
    return own | {f"benchmark/{name}": recipe for name, recipe in of_benchmarks.items()}


def _load_functions(config: Config, supplied: Supplied) -> dict[str, UserFunction]:
    return {
        name: Code.named(f"algorithm.{name}", reference).read(supplied).load_by_value()
        for name, reference in vars(config.algorithm).items()
        if name.startswith("custom_") and reference
    }


def _fingerprints(plan: Plan) -> dict[str, str]:
    """Hashes what a held-out score depends on and the settings only name."""
    found, environment = {"held_out": rows_hash(plan.corpus.held_out)}, plan.environment
    if environment:
        found["environment"] = environment.fingerprint
    if plan.reward:
        used = {part.model for each in _by_source(plan.reward, {}).values() for part in each.parts}
        others = [model.fingerprint() for name, model in plan.reward_models.items() if name in used]
        if plan.config.environment.owner and environment:  # It may give the reward.
            others.append(environment.fingerprint)
        found["reward"] = reduce(_hash_both, others, plan.reward.fingerprint)
    dated = any(model.reader.writes_date for model in plan.reward_models.values())
    if dated or any(each.reader.chat.writes_date for each in (plan.policy, plan.reference) if each):
        found["template_date"] = plan.started.date().isoformat()
    return found


def _warn_of_unknown_date(plan: Plan, start: Checkpoint | None) -> None:
    if start and not start_in_checkpoint(start) and "template_date" in plan.fingerprints:
        console.warn(
            "The chat template writes the date, and this run did not record its first day. Going "
            f"by its files, that was {plan.fingerprints['template_date']}."
        )


def _hash_both(first: str, second: str) -> str:
    return hashlib.sha256((first + second).encode()).hexdigest()


def _sources_of(functions: Mapping[str, UserFunction]) -> dict[str, bytes]:
    return {path: text for each in functions.values() for path, text in each.sources.items()}


def _steps_of_epochs(config: Config, rows: int, start: Checkpoint | None) -> int:
    """Returns the fewest steps whose batches hold `train.epochs` times the usable rows."""
    train, done, drawn, before = config.train, 0, 0, {}
    if start:
        done, drawn = start.manifest.step, start.manifest.rows_drawn
        before = start.manifest.config["train"]
        if config.algorithm.needs.batches_per_step > 1:  # The extra rows do not count.
            drawn = min(drawn, done * before["batch_size"])
    if (before.get("epochs"), before.get("batch_size")) == (train.epochs, train.batch_size):
        return before["steps"]
    left = Fraction(str(train.epochs)) * rows - drawn
    for stored in start.manifest.in_flight if start else ():  # These keep their earlier size.
        if stored.token_hashes and left > 0:
            is_dynamic = config.algorithm.needs.batches_per_step > 1
            left -= before["batch_size"] if is_dynamic else len(stored.token_hashes)
            done += 1
    return done + max(math.ceil(left / train.batch_size), 0)
