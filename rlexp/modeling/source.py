"""Fetches a model's files, and reads what can be known without its weights."""

import copy
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from rlexp import console
from rlexp.errors import UsageError, first_line
from rlexp.modeling.quantised import METHODS, method_of, note_quantisation
from rlexp.modeling.recurrent.kernels import choose_kernels_by_device

if TYPE_CHECKING:
    from rlexp.modeling.vision.tower import VisionSpec

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # Each may be an index and shards.
_DOWNLOADS_AT_ONCE = 8
_CAUSAL_LM, _CODE_REVISION = "AutoModelForCausalLM", "rlexp_code_revision"
_WITH_TOWER = "rlexp_with_tower"
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 8192  # for recurrent models, which have no limit of their own


@dataclass(frozen=True)
class ModelSource:
    name: str  # a hub id or a folder
    config: PreTrainedConfig
    tokenizer: Any
    end_ids: frozenset[int]  # from the config, the generation config and the tokenizer
    revision: str | None = None  # on the hub
    tokenizer_folder: str | None = None  # if that is not the model's own
    vision: "VisionSpec | None" = None  # if the run shows it pictures
    blindness: str = "it reads only text"  # or else why not

    @property
    def context_length(self) -> int:
        return context_length(self.config)

    @property
    def embedding_rows(self) -> int | None:
        return getattr(self.config.get_text_config(), "vocab_size", None)


def context_length(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in _CONTEXT_KEYS)
    length = next((n for n in stated if n and n > 0), _UNSTATED_CONTEXT)
    # Past this length, longrope rescales every position by the longest sequence in the batch.
    rope = getattr(text, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            length = min(length, kind["original_max_position_embeddings"])
        elif isinstance(kind, dict) and kind.get("rope_type") == "yarn" and kind.get("factor"):
            # Model cards add YaRN to the config, and leave the stated context as it was.
            original = kind.get("original_max_position_embeddings") or length
            length = max(length, int(kind["factor"] * original))
    return length


def silence_libraries() -> None:
    transformers.logging.set_verbosity_error()
    # This one says that a model's fast kernels are missing, which can make it many times slower.
    logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()


def read_config(
    name: str, *, trust_remote_code: bool, revision: str | None = None
) -> PreTrainedConfig:
    folder = Path(name).expanduser()
    if name.startswith(("/", ".", "~")) and not folder.is_dir():
        raise UsageError(f"There is no model folder {name}.")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UsageError(f"{name} is an adapter, and a whole model is needed here. Merge it.")
    if revision and folder.is_dir():
        raise UsageError(f"model.revision is for a model on the hub, and {name} is a folder.")
    with explained_failure(name, revision):
        config = AutoConfig.from_pretrained(
            folder if folder.is_dir() else name,
            trust_remote_code=trust_remote_code,
            revision=revision,
        )
    _check_trainable(name, config)
    note_quantisation(config)
    if revision:
        setattr(config, _CODE_REVISION, revision)
    return config


def build_model(config: PreTrainedConfig, *, trust_remote_code: bool) -> PreTrainedModel:
    """Builds a model in float32, with any code of its own from the revision of its config."""
    code, known = getattr(config, "auto_map", {}).get(_CAUSAL_LM), MODEL_FOR_CAUSAL_LM_MAPPING
    # Once transformers has fetched a class, it uses that again, and takes no revision.
    is_fetched = type(config) in known and not known[type(config)].__module__.startswith(
        "transformers."
    )
    fetches = trust_remote_code and code and "--" not in code and not is_fetched
    model = auto_class(config).from_config(
        config,
        dtype=torch.float32,
        attn_implementation="eager",  # the only one with all features, such as soft caps
        experts_implementation="eager",
        trust_remote_code=trust_remote_code,
        **{"code_revision": getattr(config, _CODE_REVISION, None)} if fetches else {},
    )
    choose_kernels_by_device(model)
    return model


def auto_class(config: PreTrainedConfig) -> Any:
    """Returns the class that builds a model. Some multimodal ones have no form for text alone."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _CAUSAL_LM in getattr(
        config, "auto_map", {}
    )
    is_causal &= not getattr(config, _WITH_TOWER, False)
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def with_tower(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a config that builds the whole model, where its text model could stand alone."""
    setattr(config := copy.deepcopy(config), _WITH_TOWER, True)
    return config


def has_tower(config: PreTrainedConfig) -> bool:
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and getattr(config, "vision_config", None) is not None


def open_model(
    name: str,
    *,
    trust_remote_code: bool,
    needs_weights: bool = True,
    revision: str | None = None,
    tokenizer_folder: str | None = None,
) -> ModelSource:
    config = read_config(name, trust_remote_code=trust_remote_code, revision=revision)
    if Path(name).expanduser().is_dir():
        name = str(Path(name).expanduser().resolve())
        if needs_weights and not any(
            file.suffix in (".safetensors", ".bin") for file in Path(name).iterdir()
        ):
            raise UsageError(f"The model folder {name} has no weights, such as model.safetensors.")
    if tokenizer_folder:
        tokenizer_folder = str(Path(tokenizer_folder).expanduser().resolve())
        if not has_tokenizer(Path(tokenizer_folder)):
            raise UsageError(f"model.tokenizer: there is no tokenizer in {tokenizer_folder}.")
    with explained_failure(tokenizer_folder or name, revision):
        tokenizer = AutoTokenizer.from_pretrained(
            tokenizer_folder or name, trust_remote_code=trust_remote_code, revision=revision
        )
    if tokenizer_folder and not tokenizer.chat_template:  # Its file is easily left behind.
        with suppress(OSError, ValueError):
            own = load_tokenizer(name, revision, trust_remote_code)
            tokenizer.chat_template = own.chat_template
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UsageError(f"{name} has no tokenizer files. Save the model's tokenizer there too.")
    ends = [getattr(config.get_text_config(), "eos_token_id", None), tokenizer.eos_token_id]
    with suppress(OSError):  # the file is optional
        ends.append(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
    end_ids = (i for end in ends for i in (end if isinstance(end, list) else [end]))
    known = frozenset(i for i in end_ids if i is not None)
    return ModelSource(name, config, tokenizer, known, revision, tokenizer_folder)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").exists() or (folder / "tokenizer.json").exists()


@cache
def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """Loads a tokenizer on a rank, which needs one only to find stop strings."""
    return AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code
    )


def fetch_weights(name: str, revision: str | None = None) -> Path:
    """Returns the folder that holds a model's weights, after downloading them if need be."""
    if Path(name).is_dir():
        return Path(name)
    with explained_failure(name, revision):
        folder = Path(
            huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        ).parent

        def download(file: str) -> Path:
            """Asks by name, as transformers does, since not every mirror can list a commit."""
            found = huggingface_hub.hf_hub_download(
                name, file, revision=folder.name, tqdm_class=console.Bar
            )
            return Path(found)

        for single in WEIGHT_FILES:
            with suppress(EntryNotFoundError):
                return download(single).parent
            with suppress(EntryNotFoundError):
                index = json.loads(download(f"{single}.index.json").read_bytes())
                with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                    list(pool.map(download, set(index["weight_map"].values())))
                return folder
        raise FileNotFoundError(f"Its weights, such as {WEIGHT_FILES[0]}, could not be fetched.")


@contextmanager
def explained_failure(name: str, revision: str | None = None) -> Iterator[None]:
    """Turns a failure to read a model into advice."""
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            advice = f"Accept its licence at https://huggingface.co/{name}, then `hf auth login`."
        elif "trust_remote_code" in str(error):
            advice = "It comes with code. If you trust that code, set model.trust_remote_code=true."
        elif revision:
            advice = f"Check the name, model.revision={revision} and the network."
        elif Path(name).is_dir():
            advice = (
                "The folder needs config.json, weights and a tokenizer, as save_pretrained writes."
            )
        else:
            advice = (
                "Check the name and the network; a private or gated model needs `hf auth login`."
            )
        raise UsageError(f"Cannot load the model {name}. {advice}\n{first_line(error)}") from None


def _check_trainable(name: str, config: PreTrainedConfig) -> None:
    quantised = getattr(config, "quantization_config", None)
    if quantised and (method := method_of(quantised)) not in METHODS:
        raise UsageError(
            f"{name} is quantised with {method}, and rlexp reads only {', '.join(METHODS)}. "
            "Use its unquantised release."
        )
    is_known = auto_class(config) is AutoModelForCausalLM
    is_known |= type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_known or config.is_encoder_decoder or config.get_text_config().is_encoder_decoder:
        raise UsageError(f"{name} is a {config.model_type} model, not a causal language model.")
