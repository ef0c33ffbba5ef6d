"""The driver's side of checkpoints: what identifies a run, the room needed, and each save."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from rlexp import console
from rlexp.algorithms.staleness import WEIGHT_COPIES
from rlexp.algorithms.supply import RolloutSupply
from rlexp.checkpoints.folder import (
    BEST,
    MODEL,
    Checkpoint,
    Manifest,
    drafting,
    link_best,
    prune,
    publish,
    saved_steps,
    step_of,
)
from rlexp.checkpoints.source import (
    SourceRecord,
    adapter_hash,
    describe_source,
    fingerprint,
    write_model_files,
)
from rlexp.config.mix import dataset_title
from rlexp.config.paths import nearest_existing
from rlexp.data.fingerprints import prompts_hash
from rlexp.errors import RunError, UsageError, first_line
from rlexp.lanes import Lane
from rlexp.modeling.loading import skeleton
from rlexp.redaction import without_secrets
from rlexp.run.plan import Plan
from rlexp.run.readers import reference_role
from rlexp.runtime.clients import Clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.scores import HeldOutScores
from rlexp.types import Progress

_BYTES_PER_PARAMETER = 12  # the weight and AdamW's two moments, in float32


class Saver:
    def __init__(self, plan: Plan, run: Path) -> None:
        self._plan, self.run, self._settings = plan, run, plan.config.checkpoint

    def is_due(self, step: int) -> bool:
        every = self._settings.every
        return bool(every and step and (step % every == 0 or step == self._plan.config.train.steps))

    def best_steps(self, *unsaved: int) -> list[int]:
        """Returns the steps that `checkpoint.keep_best` keeps, of those saved and `unsaved`."""
        if not self._settings.keep_best:
            return []
        candidates = {*map(step_of, saved_steps(self.run)), *unsaved} - {0}
        ranking = HeldOutScores.read(self.run).ranking
        return [step for step in ranking if step in candidates][: self._settings.keep_best]

    def mark_best(self) -> list[int]:
        best = self.best_steps()
        try:
            link_best(self.run, best[0] if best else None)
        except OSError as error:  # Some file systems have no links, and a copy may hold a folder.
            console.warn(f"{self.run / BEST} could not be updated ({first_line(error)}).")
        return best

    def save(self, step: int, clients: Clients[TrainerWorker]) -> Checkpoint:
        """Writes a step's checkpoint, and prunes the older ones."""
        return self.begin(step, clients, Lane(0)).result()

    def begin(
        self,
        step: int,
        clients: Clients[TrainerWorker],
        lane: Lane,
        progress: Progress | None = None,
        *,
        keep_older: bool = False,
        supply: RolloutSupply | None = None,
    ) -> Future[Checkpoint]:
        """Returns once the system has the files. The lane then waits for the disk, and publishes.

        So the page cache holds the snapshot, and no rank needs memory for one. No other save may
        begin until the future is done. `progress` is the step's own, where the trainer has since
        skipped an update.
        """
        plan = self._plan
        with self._explained(step), ExitStack() as stack:
            draft = stack.enter_context(drafting(self.run))
            write_model_files(draft / MODEL, plan.policy.source, self._source)
            # The lane cannot flush what another machine has written.
            flush = plan.placement.address is not None
            digests, latest = clients.trainer.save(draft, flush=flush).result()
            manifest = Manifest(
                step,
                plan.dataset.rows_drawn(step),
                progress or latest,
                clients.tying.tied,
                self.identity | plan.fingerprints | {"started": plan.started.isoformat()},
                without_secrets(asdict(plan.config)),
                adapter.to_record() if (adapter := plan.policy.spec.adapter) else None,
                tuple(supply.save(step, draft)) if supply else (),
            )
            unpublished = stack.pop_all()

        def finish() -> Checkpoint:
            with self._explained(step), unpublished:
                saved = publish(draft, manifest, digests)
            keep = self._settings.keep and self._settings.keep + keep_older
            prune(self.run, keep, self.mark_best())
            return saved

        return lane.submit(finish)

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "No space left" not in str(error) and not isinstance(error, OSError):
                raise
            earlier = saved_steps(self.run)
            raise RunError(
                f"The checkpoint of step {step} could not be written to {self.run} "
                f"({first_line(error)}). "
                + (f"{earlier[0].name} is still whole. " if earlier else "")
                + f"Make room, then: {console.resume_command(self.run)}"
            ) from None

    def check_identity(self, checkpoint: Checkpoint) -> None:
        config, saved = self._plan.config, checkpoint.manifest
        subjects = {
            "model": f"The model, model.name={config.model.name},",
            "base": f"The frozen base, model.name={config.model.name},",
            "adapter": "The adapter that the run starts from, adapter.path,",
            "reference": "The {0}, algorithm.{0},".format(reference_role(config)),
            "dataset": f"The dataset, {dataset_title(asdict(config.dataset))},",
        }
        reasons = {
            "dataset": "its training rows differ, as read, templated and parted from held-out ones",
            **dict.fromkeys(("base", "adapter"), "its values differ"),
        }
        for part, subject in subjects.items():
            if self.identity.get(part) != saved.identity.get(part):
                needs_base = saved.adapter and part in ("model", "base")
                advice = (
                    "A checkpoint of an adapter is of use only with that model."
                    if needs_base
                    else "To go on from the checkpoint's weights, start a new run with it as "
                    "model.name."
                )
                every = saved.config["eval"]["every"]
                if part == "dataset" and bool(every) != bool(config.eval.every):
                    advice = f"It had eval.every={every}, and 0 holds no rows out. {advice}"
                raise UsageError(
                    f"{subject} is not the one that {checkpoint.path} was trained with: "
                    f"{reasons.get(part, 'its weights, config or tokenizer differ')}. {advice}"
                )

    @cached_property
    def identity(self) -> dict[str, str]:
        plan = self._plan
        model = reference = fingerprint(plan.policy.source, self._source)
        if other := plan.other_model:
            reference = fingerprint(other.source, describe_source(other.source, other.spec))
        found = {"model": model, "reference": reference, "dataset": prompts_hash(plan.corpus.train)}
        if self._source.sha256:
            found["base"] = self._source.sha256
        if (adapter := plan.policy.spec.adapter) and adapter.path:
            found["adapter"] = adapter_hash(adapter.path)
        return found

    @cached_property
    def _source(self) -> SourceRecord:
        return describe_source(self._plan.policy.source, self._plan.policy.spec)


def disk_needs(plan: Plan, run: Path) -> tuple[int, int]:
    """Returns the bytes that a run's checkpoints add for good, and those that a save borrows."""
    settings, steps = plan.config.checkpoint, plan.config.train.steps
    if not (settings.every or plan.origin) or steps == plan.first_step - 1:
        return 0, 0
    module = skeleton(plan.policy.spec, plan.policy.source.config)
    copied = 4 * module.num_parameters() if plan.origin else 0  # the starting model, in float32
    parameters = module.num_parameters(only_trainable=True)
    if not settings.every:
        return copied, 0
    size, present = _BYTES_PER_PARAMETER * parameters, len(saved_steps(run))
    saves = -(-steps // settings.every) - (plan.first_step - 1) // settings.every
    if settings.keep_best:  # Any evaluation may be the best so far.
        saves += (steps - plan.first_step + 1) // plan.config.eval.every
    most = settings.keep and settings.keep + settings.keep_best
    kept = min(saves, max(most - present, 0)) if most else saves
    earlier = 4 * WEIGHT_COPIES * parameters if plan.config.train.staleness else 0  # after a stop
    return copied + kept * size, (saves > kept) * size + earlier


def check_disk(needs: Sequence[tuple[int, int]], folder: Path) -> None:
    needed = sum(kept for kept, _ in needs) + max((spare for _, spare in needs), default=0)
    nearest = nearest_existing(folder)
    if needed > (free := shutil.disk_usage(nearest).free):
        raise UsageError(
            f"The checkpoints need {needed / 2**20:,.1f} MiB, and {nearest} has "
            f"{free / 2**20:,.1f} MiB free. Lower checkpoint.keep, choose another folder with "
            "hydra.run.dir or hydra.sweep.dir, or turn saving off with checkpoint.every=0."
        )
