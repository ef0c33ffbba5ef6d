"""What a checkpoint keeps of the model that training started from: all but its weights."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlexp.chat.format import ChatFormat
from rlexp.checkpoints.folder import MODEL, SOURCE, Checkpoint, start_model_beside
from rlexp.config.mix import source_settings
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.lora.peft_folder import read_factors
from rlexp.modeling.quantised import drop_quantisation
from rlexp.modeling.source import ModelSource, fetch_weights, open_model
from rlexp.modeling.stored import StoredWeights, TensorFiles
from rlexp.modeling.tying import end_names

_SAMPLED_VALUES = 256
_MODEL_FILES = ("config.json", "generation_config.json", "*processor_config.json", "*.py")
_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template.*", "additional_chat_templates/*"),
)


@dataclass(frozen=True)
class SourceTensor:
    dtype: str
    shape: list[int]
    sample: str  # a hash of some of its values
    names: list[str]  # the model's tensors that are made from it; none if it is never loaded
    converted: bool  # whether transformers fuses or splits it


@dataclass(frozen=True)
class SourceRecord:
    name: str
    folder: str
    ends: list[str]  # the names of the embedding and the head
    tensors: dict[str, SourceTensor]
    sha256: str | None = None  # of every value, where the model is the frozen base of an adapter

    @classmethod
    def read(cls, folder: Path) -> "SourceRecord":
        record = json.loads((folder / SOURCE).read_bytes())
        tensors = {key: SourceTensor(**each) for key, each in record["tensors"].items()}
        if own := start_model_beside(folder.parent, record["name"]):
            record |= {"name": str(own), "folder": str(own)}
        return cls(**record | {"tensors": tensors})


def open_saved_model(checkpoint: Checkpoint, *, trust_remote_code: bool) -> ModelSource:
    """Returns the config and tokenizer as trained, with every token that ended a reply."""
    folder, dataset = str(checkpoint.path / MODEL), checkpoint.manifest.config["dataset"]
    source = open_model(folder, trust_remote_code=trust_remote_code, needs_weights=False)
    drop_quantisation(source.config)  # The trained weights are plain, whatever the source was.
    for config in (source.config, source.config.get_text_config()):
        config.tie_word_embeddings = checkpoint.manifest.tied
    chat = ChatFormat(
        source.tokenizer,
        source.end_ids,
        use_template=any(each["chat_template"] for each in source_settings(dataset)),
        template_kwargs=dataset["chat_template_kwargs"],
    )
    return replace(source, end_ids=chat.stop_ids)


def describe_source(source: ModelSource, spec: ModelSpec) -> SourceRecord:
    folder, module = fetch_weights(source.name, source.revision), skeleton(spec, source.config)
    stored = StoredWeights(folder, module)
    origins = {key: origin for origin in stored.origins.values() for key in origin.keys}
    tensors = {}
    for key, blank in stored.files.blanks.items():
        origin = origins.get(key)
        tensors[key] = SourceTensor(
            str(blank.dtype).removeprefix("torch."),
            list(blank.shape),
            sample_of(stored.files, key),
            origin.names if origin else [],
            bool(origin and origin.converter),
        )
    whole = _files_hash(stored.files, origins) if spec.adapter else None
    return SourceRecord(source.name, str(folder), list(end_names(module)), tensors, whole)


def check_base(record: SourceRecord, folder: Path) -> None:
    """Refuses a base model that differs in any bit from the one that an adapter was trained on."""
    files, keys = TensorFiles(folder), [key for key, each in record.tensors.items() if each.names]
    if not files.files.keys() >= set(keys) or _files_hash(files, keys) != record.sha256:
        raise UsageError(
            f"The weights in {folder} are not those that the adapter was trained on, and a "
            "checkpoint of an adapter holds no copy of them."
        )


def adapter_hash(folder: str) -> str:
    factors = read_factors(Path(folder))
    return tensors_hash(factors.__getitem__, factors)


def _files_hash(files: TensorFiles, keys: Iterable[str]) -> str:
    return tensors_hash(files.as_stored, (each for key in keys for each in files.stored_keys(key)))


def tensors_hash(read: Callable[[str], Tensor], keys: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for key in sorted(keys):
        digest.update(read(key).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(source: ModelSource, record: SourceRecord) -> str:
    """Hashes a model's config, tokenizer and a sample of its weights, but not its location."""
    config = json.loads(Path(record.folder, "config.json").read_bytes())
    settings = {
        k: v for k, v in config.items() if k not in ("transformers_version", "_name_or_path")
    }
    tensors = {key: (each.shape, each.sample) for key, each in record.tensors.items()}
    facts = settings, tensors, source.tokenizer.get_vocab(), source.tokenizer.chat_template
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def sample_of(files: TensorFiles, key: str) -> str:
    return sample_hash(files.as_stored(files.stored_keys(key)[0]))


def sample_hash(tensor: Tensor) -> str:
    """Hashes values from a tensor's start, middle and end, so that few pages are read."""
    flat = tensor.flatten()
    starts = (0, len(flat) // 2, max(len(flat) - _SAMPLED_VALUES, 0))
    sample = torch.cat([flat[start : start + _SAMPLED_VALUES] for start in starts])
    return hashlib.sha256(sample.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def _with_processor_options(files: dict[str, bytes], options: dict[str, Any]) -> dict[str, bytes]:
    """Writes `model.processor_kwargs` into the processor's files, so an export sees as trained."""
    changed = {}
    for name in files.keys() & {"preprocessor_config.json", "processor_config.json"}:
        whole = json.loads(files[name])
        own = whole if name.startswith("pre") else whole.get("image_processor", {})
        for key in ("min_pixels", "max_pixels") if "size" in options else ():
            own.pop(key, None)  # On loading, they would replace the size.
        own |= options
        changed[name] = json.dumps(whole, indent=2).encode()
    return changed


def model_files(
    source: ModelSource, record: SourceRecord, template: str | None
) -> dict[str, bytes]:
    """Reads the config, tokenizer and code, so that an export works without the source model.

    They are kept as they are, since other tools and earlier versions of transformers cannot read
    all that it would save. `template` replaces the tokenizer's chat template.
    """
    own, words = Path(record.folder), Path(source.tokenizer_folder or record.folder)
    patterns = (*_TOKENIZER_FILES, *source.tokenizer.vocab_files_names.values())
    files = {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for folder, names in ((own, _MODEL_FILES), (words, patterns))
        for name in names
        for file in folder.glob(name)
        if file.is_file()
    }
    if template:
        files = {name: text for name, text in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = template.encode()
        if b'"chat_template"' in (stated := files.get("tokenizer_config.json", b"")):
            changed = json.loads(stated) | {"chat_template": template}
            files["tokenizer_config.json"] = json.dumps(changed, indent=2).encode()
    if source.vision and (options := source.vision.processor.kwargs):
        files |= _with_processor_options(files, options)
    fields = {key: value for key, value in asdict(record).items() if value is not None}
    return files | {SOURCE: json.dumps(fields).encode() + b"\n"}
