"""Everything about a run that can be checked and settled before a weight is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlexp.checkpoints.folder import Checkpoint
from rlexp.config.schema import Config, DpoConfig, SftConfig
from rlexp.data.corpus import Corpus
from rlexp.data.dataset import Dataset, tokenise
from rlexp.data.encoding import encode_demonstration, encode_pair, encode_problem
from rlexp.data.forms import Item
from rlexp.errors import UsageError
from rlexp.generation.receiver import GeneratorSpec
from rlexp.modeling.source import silence_libraries
from rlexp.run.evaluation import with_source_model
from rlexp.run.generator import generator_dtype, generator_layout
from rlexp.run.hardware import check_fit, compute_dtype, find_nodes, pick_device, place
from rlexp.run.models import Model, check_policy, check_reference
from rlexp.runtime.placement import Placement
from rlexp.runtime.worker import WorkerSpec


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
    def generator_spec(self) -> GeneratorSpec | None:
        if self.placement.generator is None:
            return None
        config, spec = self.config, self.policy.spec
        longest = max(len(problem.ids) for problem in self.dataset.train + self.dataset.held_out)
        return GeneratorSpec(
            replace(spec, dtype=generator_dtype(config, spec.dtype)),
            config.backend,
            self.placement.device,
            config.train.micro_batch_tokens,
            longest + config.sampling.max_new_tokens,
        )


def make_plan(config: Config, corpus: Corpus, start: Checkpoint | None = None) -> Plan:
    silence_libraries()
    notes: list[str] = []
    config, weights = with_source_model(config, notes)
    nodes = find_nodes(config)
    device = pick_device(config, nodes)
    policy = check_policy(config, compute_dtype(config, device), notes)
    generator = generator_layout(config, policy.source.config, notes)
    placement = place(config, device, generator, nodes[0].cpus)
    check_fit(placement, nodes, notes)
    reference = check_reference(config, policy, notes)
    done, drawn = (start.manifest.step, start.manifest.rows_drawn) if start else (0, 0)
    tries = getattr(config.algorithm, "max_rollouts", 1)
    dataset = tokenise(
        corpus,
        _encoder(config, policy, reference),
        rows=drawn + (config.train.steps - done) * config.train.batch_size * tries,
        batch_size=config.train.batch_size,
        seed=config.seed if config.dataset.shuffle else None,
    )
    if not config.train.steps and not dataset.held_out:
        raise UsageError(f"No row can be scored: {dataset.skipped}.")
    rows: dict[str, Any] = {
        "train": len(corpus.train),
        "tokenised": len(dataset.train),
        "held_out": len(dataset.held_out),
        "truncated": sum(row.truncated for row in dataset.train + dataset.held_out),
        "skipped": dict(corpus.skipped.counts + dataset.skipped.counts),
    }
    notes += _data_notes(config, corpus, dataset, rows["truncated"])
    return Plan(
        config, placement, policy, reference, corpus, dataset, done + 1, weights, rows, notes
    )


def _encoder(config: Config, policy: Model, reference: Model | None) -> Callable[[Item], Any]:
    if isinstance(config.algorithm, DpoConfig):
        assert reference is not None
        return partial(encode_pair, policy=policy.reader, reference=reference.reader)
    if isinstance(config.algorithm, SftConfig):
        return partial(encode_demonstration, policy=policy.reader)
    new_tokens = config.sampling.max_new_tokens
    return partial(encode_problem, policy=policy.reader, max_new_tokens=new_tokens)


def _data_notes(config: Config, corpus: Corpus, dataset: Dataset[Any], truncated: int) -> list[str]:
    notes = []
    tried = len(dataset.train) + len(dataset.held_out) + dataset.skipped.counts.total()
    if corpus.skipped.counts:
        notes.append(f"Rows left out: {corpus.skipped}.")
    if dataset.skipped.counts:
        notes.append(f"Rows left out, of the {tried:,} tokenised: {dataset.skipped}.")
    if truncated:
        notes.append(
            f"{truncated:,} of the {tried:,} rows tokenised are cut to fit the length limit."
        )
    if isinstance(config.algorithm, DpoConfig) and (first := corpus.train[0].prompt).verbatim:
        notes.append(
            "There is no prompt column, so the prompt is the common start of chosen and rejected, "
            f"such as {first.question[:80]!r}. If there is one, name it with dataset.prompt_key."
        )
    if config.dataset.path and config.dataset.generate:
        notes.append(
            f"dataset.path is read with the settings of dataset={config.dataset.generate}, such as "
            "its short sampling.max_new_tokens. Add dataset=file for the general ones."
        )
    if corpus.leaked:
        notes.append(f"{corpus.leaked:,} held-out rows have a prompt that is also trained on.")
    if config.eval.every and not dataset.held_out:
        notes.append(
            "No row is held out, so nothing is evaluated. Give dataset.eval_path or eval_size."
        )
    return notes
