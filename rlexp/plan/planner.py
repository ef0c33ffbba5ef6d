"""Everything about a run that can be checked and settled before a weight is loaded."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from functools import reduce
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import MODEL, Checkpoint
from rlexp.checkpoints.source import SourceRecord, check_base
from rlexp.config.limits import check_evaluation_size
from rlexp.config.mix import is_graded
from rlexp.config.schema import Config, NoAdapter
from rlexp.datasets.corpus import Corpus
from rlexp.datasets.dataset import ALL_ROWS, Dataset
from rlexp.datasets.fingerprints import rows_hash
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.generation.weight_sync.receiver import GeneratorSpec
from rlexp.modeling.lora.adapter import AdapterSpec
from rlexp.modeling.source import ModelSource, fetch_weights, silence_libraries
from rlexp.plan.adapters import saved_adapter, with_peft_folder
from rlexp.plan.evaluation import with_own_kwargs, with_source_model
from rlexp.plan.generator import check_generator, counts_kept, generator_dtype, generator_layout
from rlexp.plan.hardware import check_fit, compute_dtype, find_nodes, pick_device, place
from rlexp.plan.memory.checks import check_memory, scorer_bytes
from rlexp.plan.models import Model, check_policy, check_reference, within_reach
from rlexp.plan.resume import start_in_checkpoint
from rlexp.plan.reward_models import RewardSource, check_lengths, open_reward_models
from rlexp.plan.rows import reward_recipe
from rlexp.plan.starting_weights import find_origin
from rlexp.plan.tokenising import tokenise_rows
from rlexp.rewards.recipe import ModelName, Recipe
from rlexp.rollouts.mismatch import error_threshold
from rlexp.runtime.placement import Placement
from rlexp.runtime.reward_client import RewardSpec
from rlexp.runtime.worker import WorkerSpec
from rlexp.usercode.functions import NOTHING, Supplied, UserFunction, load_function
from rlexp.usercode.sources import MAX_FILES, digest_of


@dataclass(frozen=True)
class Plan:
    config: Config
    placement: Placement
    policy: Model
    reference: Model | None
    corpus: Corpus
    dataset: Dataset[Any]
    first_step: int
    weights: Checkpoint | None  # to score in place of the model's own
    rows: dict[str, Any]  # how many were used, cut and left out
    notes: list[str]  # warnings, for when the run starts
    reward: Recipe | None = None  # if the algorithm samples completions, and has them graded
    functions: Mapping[str, UserFunction] = field(default_factory=dict)  # by `custom_` setting
    origin: Checkpoint | None = None  # whose weights the run starts from, until they are exported
    started: datetime = datetime.min  # the run's first start, at which its template's clock stands
    fingerprints: dict[str, str] = field(default_factory=dict)  # of what the settings only name
    cwd: Path = field(default_factory=Path.cwd)  # where the settings' relative paths start
    reward_models: Mapping[ModelName, RewardSource] = field(default_factory=dict)
    environment: EnvironmentSpec | None = None

    @property
    def sources(self) -> dict[str, bytes]:
        """The files of the user's code."""
        owners = (each.sources for each in (self.reward, self.environment) if each)
        return dict(ChainMap(_sources_of(self.functions), *map(dict, owners)))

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
        longest = max(len(problem.ids) for problem in self.dataset.train + self.dataset.held_out)
        longest += config.sampling.max_new_tokens
        if config.environment.has_class:  # Its reset may add to a prompt.
            longest = min(longest + config.environment.max_output, self.policy.reader.max_length)
        return GeneratorSpec(
            replace(spec, dtype=generator_dtype(config, spec.dtype)),
            config.backend,
            self.placement.device,
            config.train.most_pass_tokens,
            longest,
            stops_on_text=bool(config.sampling.stop_strings),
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
) -> Plan:
    """Plans a training run. The plan's config has `train.epochs` worked out into `train.steps`."""
    silence_libraries()
    notes: list[str] = []
    config = with_peft_folder(config)
    source, origin = find_origin(config, start, notes)
    if origin:  # The run that it names may go on, so the step is recorded.
        config = replace(
            config, model=replace(with_own_kwargs(config.model, origin), name=str(origin.path))
        )
    train = config.train
    functions = {
        name: load_function(f"algorithm.{name}", reference, supplied)
        for name, reference in vars(config.algorithm).items()
        if name.startswith("custom_") and reference
    }
    done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
    in_flight = start.manifest.in_flight if start else ()
    drawn += sum(len(each.token_hashes) for each in in_flight)
    ahead = train.steps - done + train.staleness + sum(not each.token_hashes for each in in_flight)
    reachable = drawn + ahead * config.most_rows_per_step
    rows = ALL_ROWS if train.epochs else reachable
    plan = _plan(config, corpus, supplied, rows, started, source)
    fingerprints = {"train": rows_hash(corpus.train)} | plan.fingerprints
    if code := _sources_of(functions):
        fingerprints["custom_code"] = digest_of(code)
    if start and "started" not in start.manifest.identity and "template_date" in fingerprints:
        notes.append(
            "The chat template writes the date, and this run did not record its first day. Going "
            f"by its files, that was {fingerprints['template_date']}."
        )
    steps = (
        _steps_of_epochs(config, len(plan.dataset.train), start) if train.epochs else train.steps
    )
    return replace(
        plan,
        config=replace(config, train=replace(train, steps=steps)),
        first_step=done + 1,
        functions=functions,
        origin=origin,
        notes=notes + plan.notes,
        fingerprints=fingerprints,
    )


def plan_evaluation(
    config: Config, corpus: Corpus, supplied: Supplied = NOTHING, started: datetime | None = None
) -> Plan:
    notes: list[str] = []
    config, weights = with_source_model(config, notes)
    adapter = saved_adapter(weights, config) if weights else None
    config = (
        replace(config, adapter=NoAdapter()) if weights else with_peft_folder(config, trains=False)
    )
    reference = config.algorithm.needs.reference
    # A reference that scores each step's tokens may serve only a penalty in training.
    with_reference = not (reference and reference.per_token and not reference.in_evaluation)
    started = start_in_checkpoint(weights) or started  # It gets the prompts that it trained on.
    plan = _plan(
        config, corpus, supplied, 0, started, with_reference=with_reference, adapter=adapter
    )
    policy, scorers = plan.policy, scorer_bytes(plan)
    check_memory(policy.source.config, policy.spec, plan.placement, trains=False, scorers=scorers)
    if weights and adapter:
        base = fetch_weights(policy.source.name, policy.source.revision)
        check_base(SourceRecord.read(weights.path / MODEL), base)
    if not plan.dataset.held_out:
        reasons = "; ".join(filter(None, map(str, (corpus.skipped, plan.dataset.skipped))))
        raise UsageError(f"No row can be scored: {reasons}.")
    return replace(plan, weights=weights, notes=notes + plan.notes)


def _plan(
    config: Config,
    corpus: Corpus,
    supplied: Supplied,
    rows: int,
    started: datetime | None,
    source: ModelSource | None = None,
    *,
    with_reference: bool = True,
    adapter: AdapterSpec | None = None,
) -> Plan:
    """Probes the models, places the ranks, and tokenises the `rows` that the run can reach.

    `adapter` is that of a checkpoint, in place of one that the settings describe.
    """
    silence_libraries()
    notes: list[str] = []
    check_evaluation_size(config, len(corpus.held_out))
    nodes, started = find_nodes(config), started or datetime.now().astimezone()
    device = pick_device(config, nodes)
    policy = check_policy(config, compute_dtype(config, device), notes, started, source)
    if adapter:
        policy = replace(policy, spec=replace(policy.spec, adapter=adapter))
    generator = generator_layout(config, policy.source.config, notes)
    check_generator(config, policy.spec, device, notes)
    placement = place(config, device, generator, nodes[0].cpus)
    check_fit(placement, nodes, notes if config.cluster.parallel_jobs == 1 else [])
    check_memory(policy.source.config, policy.spec, placement, trains=False)
    reference = check_reference(config, policy, notes, started) if with_reference else None
    policy = within_reach(config, policy, reference)
    readers = policy.reader, reference.reader if reference else None
    reward = reward_recipe(config, supplied) if is_graded(config) else None
    reward_models = open_reward_models(config, policy.spec.dtype, started)
    tokenised = tokenise_rows(config, corpus, readers, reward, rows)
    dataset, counts = tokenised.dataset, tokenised.counts
    notes += tokenised.notes
    notes += check_lengths(config, reward_models.values(), dataset)
    if reward and len(reward.sources) >= MAX_FILES:
        notes.append(f"Only the first {MAX_FILES} files that the reward imports are recorded.")
    fingerprints = {"held_out": rows_hash(corpus.held_out)}
    environment = None
    if config.environment.is_used:
        environment = EnvironmentSpec.of(config.environment, supplied)
        fingerprints["environment"] = environment.fingerprint
    if reward:
        others = [model.fingerprint() for model in reward_models.values()]
        if environment and environment.factory:  # Its class may give the reward.
            others.append(environment.fingerprint)
        fingerprints["reward"] = reduce(_hash_both, others, reward.fingerprint)
    dated = any(model.reader.writes_date for model in reward_models.values())
    if dated or any(reader and reader.chat.writes_date for reader in readers):
        fingerprints["template_date"] = started.date().isoformat()
    plan = Plan(
        config, placement, policy, reference, corpus, dataset, 1, None, counts, notes, reward
    )
    return replace(
        plan,
        started=started,
        fingerprints=fingerprints,
        reward_models=reward_models,
        environment=environment,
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
