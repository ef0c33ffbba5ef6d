"""The driver's side of checkpoints: what identifies a run, the room needed, and each save."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from rlexp import console
from rlexp.checkpoints.folder import (
    BEST,
    Checkpoint,
    DamagedError,
    Manifest,
    Stamps,
    drafting,
    file_stamps,
    link_best,
    prune,
    publish,
    read_checkpoint,
    saved_steps,
    step_of,
)
from rlexp.config.mix import dataset_title
from rlexp.config.paths import nearest_existing
from rlexp.errors import RunError, UsageError, first_line
from rlexp.files.redaction import without_secrets
from rlexp.modeling.loading import skeleton
from rlexp.plan.planner import Plan
from rlexp.plan.tokenizers import reference_role
from rlexp.process.background import Lane
from rlexp.rollouts.staleness import WEIGHT_COPIES
from rlexp.rollouts.supply import RolloutSupply
from rlexp.run.snapshot import Snapshot
from rlexp.runtime.clients import Clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.scores import HeldOutScores
from rlexp.training.muon import hidden_matrices
from rlexp.types import Progress

_BYTES_PER_PARAMETER = 12  # the weight and AdamW's two moments, in float32


class Saver:
    def __init__(self, plan: Plan, run: Path, start: Checkpoint | None) -> None:
        self._start = start
        self._plan, self.run, self._settings = plan, run, plan.config.checkpoint
        self._whole: dict[tuple[Path, Stamps], bool] = {}

    def is_due(self, step: int) -> bool:
        every = self._settings.every
        return bool(every and step and (step % every == 0 or step == self._plan.config.train.steps))

    def best_steps(self, *unsaved: int) -> list[int]:
        """Returns the steps that `checkpoint.keep_best` keeps, of those saved and `unsaved`.

        Scores by another reward or on other rows do not compare, so each period keeps its own
        best. The latest period's come first.
        """
        if not self._settings.keep_best:
            return []
        saved = {step_of(path): path for path in saved_steps(self.run)}

        def counts(step: int) -> bool:
            return step > 0 and (step in unsaved or (step in saved and self._is_whole(saved[step])))

        return [
            step
            for period in reversed(HeldOutScores.by_period(self.run))
            for step in itertools.islice(filter(counts, period.ranking), self._settings.keep_best)
        ]

    def _is_whole(self, checkpoint: Path) -> bool:
        """Verifies a checkpoint's content again only if one of its files has been touched."""
        if (key := (checkpoint, file_stamps(checkpoint))) not in self._whole:
            try:
                self._whole[key] = bool(read_checkpoint(checkpoint))
            except DamagedError as error:
                self._whole[key] = False
                console.warn(f"{checkpoint} is damaged, so it is not kept as the best: {error}.")
        return self._whole[key]

    def mark_best(self) -> list[int]:
        best = self.best_steps()
        try:
            link_best(self.run, best[0] if best else None)
        except OSError as error:  # Some file systems have no links, and a copy may hold a folder.
            console.warn(f"{self.run / BEST} could not be updated ({first_line(error)}).")
        return best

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
            self.snapshot.write(draft)
            # The lane cannot flush what another machine has written, and is slow to hash it.
            flush = plan.placement.address is not None
            digests, latest = clients.trainer.save(draft, flush=flush)
            manifest = Manifest(
                step,
                plan.dataset.rows_drawn(step),
                progress or latest,
                clients.tying.tied,
                self.snapshot.identity | plan.fingerprints | {"started": plan.started.isoformat()},
                without_secrets(asdict(plan.config)),
                adapter.to_record() if (adapter := plan.policy.spec.adapter) else None,
                tuple(supply.save(step, draft)) if supply else (),
                four_bit.to_record() if (four_bit := plan.policy.spec.four_bit) else None,
            )
            unpublished = stack.pop_all()

        def finish() -> Checkpoint:
            with self._explained(step), unpublished:
                saved = publish(draft, manifest, digests)
            self._whole[saved.path, file_stamps(saved.path)] = True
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
            if self.snapshot.identity.get(part) != saved.identity.get(part):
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
    def snapshot(self) -> Snapshot:
        return Snapshot.take(self._plan, self._start)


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
    by_muon = hidden_matrices(module) if plan.config.train.optimizer == "muon" else ()
    spared = 4 * sum(each.numel() for each in by_muon if each.requires_grad)  # a second moment
    size, present = _BYTES_PER_PARAMETER * parameters - spared, len(saved_steps(run))
    saves = -(-steps // settings.every) - (plan.first_step - 1) // settings.every
    if settings.keep_best or plan.config.eval.prune:  # Any evaluation may end in a save.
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
