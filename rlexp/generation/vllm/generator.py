"""One rank of a vLLM engine. Only this package imports vLLM.

Each rank is a process of ours with a whole scheduler (vLLM's external launcher), so that vLLM
starts no process and no server, and its ranks are placed and watched like the trainer's.
"""

import importlib.util
import itertools
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoConfig
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

from rlexp.config.schema import VllmConfig
from rlexp.errors import RunError, UsageError
from rlexp.files.pictures import Picture
from rlexp.generation.session import Completion, Session, TurnRequest
from rlexp.generation.vllm.adapter import VllmAdapter
from rlexp.generation.vllm.limits import (
    kv_values_per_token,
    merges_adapter,
    refuse_untied,
    sampling_arguments,
    with_engine_args,
)
from rlexp.generation.vllm.pictures import VllmPictures, take_features
from rlexp.generation.vllm.repairs import (
    limit_vocabulary,
    repack_experts_anew,
    restore_constants,
    save_constants,
)
from rlexp.generation.vllm.transfer import TRANSPORT
from rlexp.generation.weight_sync.receiver import GeneratorSpec, NamedTensors, Receiver
from rlexp.kernels.nf4 import ABSMAX, Nf4Weight, Packing
from rlexp.modeling.lora.adapter import block_of, factors_in
from rlexp.modeling.quantised import drop_quantisation
from rlexp.modeling.recurrent.layers import is_recurrent
from rlexp.modeling.source import has_tower
from rlexp.modeling.stored import own_class
from rlexp.modeling.tying import end_names
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.parallel.experts import is_experts
from rlexp.parallel.fsdp import stays_float32
from rlexp.parallel.groups import Group
from rlexp.process import heartbeat
from rlexp.transformers_internals import revert_weight_conversion
from rlexp.types import Sampling

_ROUTES = "enable_return_routed_experts"


class VllmGenerator(Receiver):
    def __init__(self, spec: GeneratorSpec, group: Group) -> None:
        super().__init__(spec)
        if current_platform.device_type != spec.device:
            raise UsageError(
                f"This run is on {spec.device}, and the installed vLLM finds "
                f"{current_platform.device_type or 'no device that it was built for'}. Its "
                "published wheel needs a GPU; docs/generation.md has the way to a CPU build."
            )
        os.environ.update(RANK=str(group.rank), LOCAL_RANK="0")
        assert isinstance(spec.backend, VllmConfig)
        experts = (name for name, module in self.skeleton.named_modules() if is_experts(module))
        self._expert_layers = [block_of(name) for name in experts]
        trust, revision = spec.model.trust_remote_code, spec.model.revision
        stored = AutoConfig.from_pretrained(
            spec.model.name, trust_remote_code=trust, revision=revision
        )
        self._is_quantised = bool(getattr(stored, "quantization_config", None))
        # vLLM builds the checkpoint's own class, of which rlexp may train only the text model.
        whole = own_class(stored)
        self._as_stored = (
            whole if whole and type(whole) is not type(self.skeleton) else self.skeleton
        )
        self._factors: dict[str, Tensor] = {}  # They arrive before any weight of the base.
        self._halves: dict[str, Tensor] = {}  # codes or absmax, until the other arrives
        self._adapter: VllmAdapter | None = None
        adapter, dtype = spec.model.adapter, spec.model.dtype
        self._pictures = VllmPictures(spec.model, spec.device) if spec.model.vision else None
        if adapter and (pictures := self._pictures):  # The tower's factors stay with the tower.
            layers = {
                n: each for n, each in adapter.layers.items() if not pictures.holds(f"{n}.weight")
            }
            adapter = replace(adapter, layers=layers) if layers else None
        if adapter and not merges_adapter(spec.backend, dtype):
            self._adapter = VllmAdapter(adapter, spec.model.torch_dtype, group)
        try:
            self._llm = _start(self._options(group))
        except (TypeError, ValueError, AssertionError, VLLMValidationError) as error:
            other = "backend.merge_adapter=true or " if self._adapter else ""
            is_lacking = has_tower(stored) and not importlib.util.find_spec("torchvision")
            hint = " For most multimodal models it needs torchvision." * is_lacking
            raise UsageError(
                f"vLLM does not start with {spec.model.name}.{hint} Check backend.engine_args and "
                f"backend.memory_fraction, or use {other}backend=torch.\n"
                f"{type(error).__name__}: {error}"
            ) from None
        self._asleep, self._parameter_names = False, dict(self.skeleton.named_parameters()).keys()

        embedding, head = end_names(self.skeleton)
        tied = self.skeleton.get_parameter(embedding) is self.skeleton.get_parameter(head)
        (has_head,) = self._llm.apply_model(
            lambda model: any(name.endswith("lm_head") for name, _ in model.named_modules())
        )
        if not tied and not has_head:
            refuse_untied(spec.model.name, self.skeleton.config)
        # vLLM may keep a repacked copy of a tied head, which would go stale.
        self._twins = {embedding: head} if tied and has_head else {}
        if self._pictures:
            self._llm.apply_model(partial(take_features, dtype=spec.model.torch_dtype))
        self._llm.init_weight_transfer_engine({"init_info": {"group": group}})

    @property
    def keeps_base(self) -> bool:
        return self._adapter is not None

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        size, banned = sampling.distribution.vocab_size, sampling.distribution.banned
        self._llm.apply_model(partial(limit_vocabulary, size=size, banned=banned))
        self._sampling, self._turns = sampling, dict[str, TurnRequest]()  # by vLLM's request id
        yield self

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, Completion]:
        """Starts the new turns, decodes, and returns the turns that have ended.

        Each turn is a request of its own. vLLM's prefix cache has what came before it.
        """
        engine, finished = self._llm.llm_engine, {}
        for turn in turns:
            self._turns[name := str(next(self._llm.request_counter))] = turn
            engine.add_request(
                name,
                self._prompt(turn),
                self._parameters(turn.sampling or self._sampling, turn),
                lora_request=self._adapter.request if self._adapter else None,
            )
        for _ in itertools.islice(itertools.count(), passes):
            if not engine.has_unfinished_requests():
                break
            for output in engine.step():  # A sampling mask lists every kept id, so none is kept.
                turn = self._turns.pop(output.request_id)
                sampling = turn.sampling or self._sampling
                completion = _completion(output.outputs[0], sampling, self._expert_layers)
                if self._adapter:  # vLLM's versions are the base's, and the request named this one.
                    completion = replace(completion, version=self._version)
                finished[turn.context] = completion
            heartbeat.beat()
        return finished

    def encode(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        assert self._pictures is not None
        return list(map(self._pictures.tower.encode, pictures))

    def _prompt(self, turn: TurnRequest) -> Any:
        if self._pictures and turn.pictures:
            return self._pictures.prompt(turn, self._version)
        return self._llm.renderer.render_cmpl([{"prompt_token_ids": list(turn.prompt)}])[0]

    def sleep(self) -> None:
        if not self._asleep:
            (self._constants,) = self._llm.apply_model(save_constants)
        self._llm.sleep(level=2)  # level 1 would keep the old weights, and bring them back
        self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM did not reset its prefix cache after a weight update.")

    def _open(self) -> None:
        if self._asleep:
            self._llm.wake_up(["weights"])
            self._llm.apply_model(partial(restore_constants, saved=self._constants))
        if self._with_base and self.device.type == "cpu":
            self._llm.apply_model(repack_experts_anew)
        if self._with_base:
            self._llm.start_weight_update()

    def _load(self, tensors: NamedTensors) -> None:
        named = self._dequantised(dict(tensors))
        if self._pictures:
            self._pictures.take(named)
        # The bucket's memory is reused, so the factors are copied.
        self._factors |= {name: named.pop(name).clone() for name in factors_in(named)}
        if not named:
            return
        if self.spec.model.adapter:
            self._check_arrived(factors_in(self._needed))
        named = {name: self._as_run(name, tensor) for name, tensor in named.items()}
        copies = {twin: named[name] for name, twin in self._twins.items() if name in named}
        # vLLM reads the names and shapes of a checkpoint, not those of a loaded model.
        own, twins = map(self._as_checkpoint, (named, copies))
        self._llm.update_weights({"update_info": {"tensors": own, "twins": twins}})

    def _dequantised(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns plain tensors. vLLM has no kernels for NF4, so it holds the same values whole."""
        if not (four_bit := self.spec.model.four_bit):
            return tensors
        halves, dtype = self._halves, self.spec.model.torch_dtype
        for name in [n for n in tensors if n.endswith(ABSMAX) or n + ABSMAX in self._names]:
            halves[name] = tensors.pop(name).clone()
        for name in [name for name in halves if name + ABSMAX in halves]:
            packing = Packing(dtype, name in four_bit.transposed)
            tensors[name] = Nf4Weight(halves.pop(name), halves.pop(name + ABSMAX), packing).values()
        return tensors

    def _close(self, version: int) -> None:
        if self._with_base:
            self._llm.finish_weight_update(str(version))
        if self._adapter:
            self._adapter.replace(self._llm, self._factors)
        self._factors, self._version = {}, version

    def _as_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        ours, theirs = map(_decoder_prefix, (self.skeleton, self._as_stored))
        named = {
            theirs + name.removeprefix(ours) if name.startswith(ours) else name: tensor
            for name, tensor in tensors.items()
        }
        return revert_weight_conversion(self._as_stored, named)

    def _as_run(self, name: str, base: Tensor) -> Tensor:
        """Returns a tensor as vLLM is to hold it. A merge is rounded once."""
        adapter = None if self._adapter else self.spec.model.adapter
        whole = adapter.merged(name, base, self._factors) if adapter else base
        is_cast = name in self._parameter_names and not stays_float32(name)
        return whole.to(self.spec.model.torch_dtype) if is_cast else whole

    def _options(self, group: Group) -> dict[str, Any]:
        spec, backend, config = self.spec, self.spec.backend, self.skeleton.config
        assert isinstance(backend, VllmConfig)
        options: dict[str, Any] = {
            "model": spec.model.name,
            "revision": spec.model.revision,
            "tokenizer_revision": spec.model.revision,
            "dtype": spec.model.dtype,
            "trust_remote_code": spec.model.trust_remote_code,
            "hf_overrides": {"tie_word_embeddings": config.tie_word_embeddings},
            "load_format": "dummy",
            "skip_tokenizer_init": not spec.stops_on_text,
            "generation_config": "vllm",  # none of the model's own sampling defaults
            "logprobs_mode": "processed_logprobs",  # the default ignores temperature and cuts
            "max_model_len": spec.max_length,
            "max_num_seqs": backend.max_sequences,
            "enable_prefix_caching": True,
            "tensor_parallel_size": group.size,
            "distributed_executor_backend": "external_launcher",
            "disable_custom_all_reduce": True,  # it must see every GPU, and a rank sees one
            "weight_transfer_config": {"backend": TRANSPORT},
        }
        if spec.device == "cuda":
            options |= {
                "gpu_memory_utilization": backend.gpu_share,
                "enable_sleep_mode": backend.colocated,
                "return_sampling_mask": spec.counts_kept,
                _ROUTES: bool(self._expert_layers),
            }
            options["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
        else:
            tokens = max(backend.planned_cache_tokens, 2 * spec.max_length)
            per_token = kv_values_per_token(config, group.size) * spec.model.torch_dtype.itemsize
            os.environ["RLEXP_ENGINE"] = group.all_gather_object(secrets.token_hex(8))[0]
            options |= {
                "enforce_eager": True,
                "kv_cache_memory_bytes": tokens * per_token,
                "distributed_executor_backend": _CpuExecutor,
            }
            # After a part of a prompt, vLLM rewinds the sample's random stream, and a CPU's cannot.
            # Recurrent layers need such parts for their prefix cache.
            if spec.model.packed and not any(map(is_recurrent, self.skeleton.modules())):
                options["enable_chunked_prefill"] = False
        if self._adapter:
            options |= self._adapter.engine_options
        if self._pictures:
            options |= self._pictures.engine_options
        elif self._as_stored is not self.skeleton:
            options["language_model_only"] = True
        options = with_engine_args(options, backend.engine_args or {})
        if self._is_quantised:
            options["hf_overrides"] = partial(_as_plain, options["hf_overrides"])
        return options

    def _parameters(self, sampling: Sampling, turn: TurnRequest) -> SamplingParams:
        masked = self._llm.model_config.return_sampling_mask
        return SamplingParams(
            **sampling_arguments(sampling.distribution, masked=masked),
            seed=int(np.random.default_rng(turn.key).integers(2**63)),
            max_tokens=turn.max_tokens,
            output_kind=RequestOutputKind.FINAL_ONLY,
            stop_token_ids=sorted(sampling.stop_ids),
            ignore_eos=True,  # only the tokens above stop it, as they do the built-in generator
            logprobs=0,
            stop=list(sampling.stop_strings),
            detokenize=bool(sampling.stop_strings),
            skip_special_tokens=False,  # A stop string may be a special token.
            spaces_between_special_tokens=False,
        )


class _CpuExecutor(ExecutorWithExternalLauncher):
    """Replaces the address "env://", which gives CPU ranks an invalid shared-memory name."""

    def _distributed_args(self) -> tuple[str, int, int]:
        _, rank, local_rank = super()._distributed_args()
        return f"file://{os.environ['RLEXP_ENGINE']}", rank, local_rank


def _decoder_prefix(model: Any) -> str:
    decoder = model.get_decoder()
    return next(f"{name}." for name, part in model.named_modules() if part is decoder)


def _as_plain(overrides: dict[str, Any], config: Any) -> Any:
    """Tells vLLM that the weights are plain, as the trainer sends them. A mapping cannot delete."""
    config.update(overrides)
    drop_quantisation(config)
    return config


def _start(options: dict[str, Any]) -> LLM:
    """Starts vLLM, without routes where it says at once that its runner cannot return them."""
    try:
        return LLM(**options)
    except ValueError as error:
        if not (options.get(_ROUTES) and "AuxOutput" in str(error)):
            raise
    return LLM(**options | {_ROUTES: False})


def _completion(
    output: Any, sampling: Sampling, expert_layers: Sequence[int | None] = ()
) -> Completion:
    ids = tuple(output.token_ids)
    logprobs = tuple(step[token].logprob for token, step in zip(ids, output.logprobs, strict=True))
    version = min(int(span.version) for span in output.weight_versions)
    ended = ids[-1] in sampling.stop_ids or isinstance(output.stop_reason, str)
    if output.sampling_mask and sampling.distribution.temperature == 0:
        logprobs = (math.nan,) * len(ids)  # They were normalised over the one token that was left.
    mask = output.sampling_mask if sampling.distribution.truncates else None
    kept = tuple(map(len, mask.token_ids)) if mask else ()
    if (routes := output.routed_experts) is not None:  # It has rows for dense layers too.
        routes = np.ascontiguousarray(routes[:, list(expert_layers)], np.int16)
    return Completion.of(ids, logprobs, kept, truncated=not ended, version=version, routes=routes)
