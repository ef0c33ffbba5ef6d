"""All that a run's checkpoints need of its inputs. It is read once, as the models are loaded, so
that nothing which happens to their files afterwards costs a step or misleads an export."""

from dataclasses import dataclass
from pathlib import Path

from rlexp.chat.text_tools import TEXT_TOOLS, text_tools_template
from rlexp.checkpoints.folder import (
    MODEL,
    TRAINED_PROMPTS,
    WITH_TOWER,
    Checkpoint,
    Stamps,
    file_stamps,
)
from rlexp.checkpoints.source import adapter_hash, describe_source, fingerprint, model_files
from rlexp.datasets.corpus import trained_hashes
from rlexp.datasets.fingerprints import prompts_hash
from rlexp.errors import UsageError
from rlexp.modeling.source import WEIGHT_FILES, fetch_weights
from rlexp.plan.evaluation import trained_prompts
from rlexp.plan.planner import Plan


@dataclass(frozen=True)
class Snapshot:
    identity: dict[str, str]  # fingerprints of the inputs, and what an export must know
    files: dict[str, bytes]  # of a checkpoint's model folder
    stamps: Stamps  # of the weights' files

    @classmethod
    def take(cls, plan: Plan, start: Checkpoint | None) -> "Snapshot":
        stamps, policy = _stamps(plan), plan.policy
        record = describe_source(policy.source, policy.spec)
        model = reference = fingerprint(policy.source, record)
        if other := plan.other_model:
            reference = fingerprint(other.source, describe_source(other.source, other.spec))
        found = {"model": model, "reference": reference, "dataset": prompts_hash(plan.corpus.train)}
        found["dtype"] = policy.spec.dtype
        found["stop_ids"] = " ".join(map(str, sorted(policy.reader.chat.stop_ids)))
        if policy.spec.vision:
            found[WITH_TOWER] = "true"
        if record.sha256:
            found["base"] = record.sha256
        if (adapter := policy.spec.adapter) and adapter.path:
            found["adapter"] = adapter_hash(adapter.path)
        files = model_files(policy.source, record, _changed_template(plan))
        return cls(found, files | {TRAINED_PROMPTS: _trained_prompts(plan, start)}, stamps)

    def check_loaded(self, plan: Plan) -> None:
        """Refuses ranks that may have loaded other weights than those of the snapshot."""
        if changed := sorted(self.stamps ^ _stamps(plan)):
            raise UsageError(f"{changed[0][0]} has changed since this run read it. Start again.")

    def write(self, checkpoint: Path) -> None:
        for name, content in self.files.items():
            (file := checkpoint / MODEL / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def _stamps(plan: Plan) -> Stamps:
    sources = [model.source for model in (plan.policy, plan.other_model) if model]
    folders = [fetch_weights(source.name, source.revision) for source in sources]
    if (adapter := plan.policy.spec.adapter) and adapter.path:
        folders.append(Path(adapter.path))
    patterns = [f"*{Path(name).suffix}" for name in WEIGHT_FILES]
    return frozenset().union(*(file_stamps(each, name) for each in folders for name in patterns))


def _changed_template(plan: Plan) -> str | None:
    """Returns the chat template that the run trains with, unless the tokenizer's files have it."""
    chat = plan.policy.reader.chat
    as_text = any(TEXT_TOOLS in getattr(row, "notes", ()) for row in plan.dataset.train)
    if plan.config.environment.agent:  # It may offer tools in any request.
        as_text = not plan.policy.reader.episodes.writes_calls
    if chat.template and as_text:
        return text_tools_template(
            chat.tokenizer.get_chat_template(), chat.template.renderer.dialect
        )
    model, template = plan.config.model, chat.tokenizer.chat_template
    # Another tokenizer may have taken the model's, and any takes that of a processor.
    is_changed = model.chat_template or model.tokenizer or plan.policy.spec.vision
    return template if is_changed and isinstance(template, str) else None


def _trained_prompts(plan: Plan, start: Checkpoint | None) -> bytes:
    """Returns the hashes of the rows that this run, or its start, trains on.

    With rows held out, all others count, so that an export is scored on the same ones.
    """
    items = plan.corpus.train if plan.corpus.held_out else plan.dataset.train_items
    earlier = trained_prompts(str(start.path) if start else plan.policy.source.name, plan.config)
    return b"".join(sorted(trained_hashes(items) | earlier))
