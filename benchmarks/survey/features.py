"""What the survey times. A feature takes the inputs and a scale, 1 or 10, and gives a command.

Most use a tiny model, so that their time is rlexp's own. `make bench` times a real model's step.
Commands run in one folder, in this order, so a later one can read what an earlier one wrote.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import workloads
from benchmarks.survey.inputs import Inputs

_SIZES = {1: "14M", 10: "135M"}


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    until: str | None = None  # It is stopped at the first line that has this.
    requests: int = 0  # that are then sent to the address in that line


def rlexp(*words: object, until: str | None = None, requests: int = 0) -> Command:
    return Command((sys.executable, "-m", "rlexp", *map(str, words)), until, requests)


def python(code: str) -> Command:
    return Command((sys.executable, "-c", code))


def _settings(inputs: Inputs, rows: int, algorithm: str = "grpo", shape: str = "tiny") -> list[str]:
    words = [f"model.name={inputs.model(shape)}", f"algorithm={algorithm}", "dataset=file"]
    words += [f"dataset.path={inputs.rows(rows, algorithm)}", "cluster.device=cpu"]
    if algorithm == "distill":
        words.append(f"algorithm.teacher={inputs.model('tiny experts')}")
    if algorithm == "grpo":
        words.append(f"dataset.reward={workloads.__file__}:never_flat")
    return words + ["sampling.max_new_tokens=16"] * (algorithm in ("grpo", "distill"))


def _training(algorithm: str, *more: str) -> Callable[[Inputs, int], list[str]]:
    def words(inputs: Inputs, scale: int) -> list[str]:
        return [*_settings(inputs, 1000 * scale, algorithm), f"train.steps={10 * scale}", *more]

    return words


def _by_command(words: Callable[[Inputs, int], list[str]], *first: str) -> "Feature":
    return lambda inputs, scale: rlexp(*first, *words(inputs, scale))


def _by_api(call: str, words: Callable[[Inputs, int], list[str]]) -> "Feature":
    def command(inputs: Inputs, scale: int) -> Command:
        config = f"rlexp.load_config(*{words(inputs, scale)!r})"
        return python(f"import rlexp; rlexp.{call.format(config=config, scale=scale)}")

    return command


def _held_out(inputs: Inputs, scale: int) -> list[str]:
    return [*_settings(inputs, 100), f"dataset.eval_path={inputs.rows(1000 * scale)}"]


def _episodes(*more: str) -> Callable[[Inputs, int], list[str]]:
    fixed = "environment=lookup", "sampling.max_new_tokens=24", "eval.every=0", *more
    return lambda i, scale: [f"model.name={i.model()}", f"train.steps={3 * scale}", *fixed]


def _saving(inputs: Inputs, scale: int, every: int) -> Command:
    words = _settings(inputs, 100, "sft", _SIZES[scale])
    words += ["train.steps=3", "train.batch_size=1", "eval.every=0", "checkpoint.keep=1"]
    return rlexp(*words, f"checkpoint.every={every}", f"hydra.run.dir=saved_{every}_{scale}")


def _seeds(count: int) -> tuple[str, ...]:
    return "-m", f"seed=range({count})", "checkpoint.every=0"


def _tokenising(inputs: Inputs, scale: int) -> Command:
    return python(
        "import json, transformers\n"
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({str(inputs.model())!r})\n"
        f"rows = map(json.loads, open({str(inputs.rows(10_000 * scale, 'sft'))!r}))\n"
        "chats = [[{'role': 'user', 'content': row['prompt']},\n"
        "    {'role': 'assistant', 'content': row['completion']}] for row in rows]\n"
        "tokenizer.apply_chat_template(chats)"
    )


Feature = Callable[[Inputs, int], Command]

# Each is named with its input at a scale of 1. A floor is the same work with no rlexp.
FEATURES: dict[str, Feature] = {
    "floor: importing a model": lambda *_: python("from transformers import Qwen3ForCausalLM"),
    "--help": lambda *_: rlexp("--help"),
    "floor: tokenising 10,000 rows": _tokenising,
    "data, 10,000 rows": lambda i, n: rlexp("data", *_settings(i, 10_000 * n, "sft"), "--all"),
    "plan, 135M": lambda i, n: rlexp(
        "plan", "--gpu-memory=80", f"model.name={i.weightless('1.5B' if n > 1 else '135M')}"
    ),
    "doctor, 14M": lambda i, n: rlexp("doctor", *_settings(i, 100, shape=_SIZES[n])),
    **{
        f"{name}, 10 steps": _by_command(_training(name))
        for name in ("grpo", "distill", "dpo", "kto", "sft")
    },
    "rlexp.train, 10 steps": _by_api("train({config})", _training("grpo")),
    **{
        f"{title}, 10 steps": _by_command(_training("grpo", *more))
        for title, *more in (
            ("bfloat16", "model.dtype=bfloat16"),
            ("lora", "adapter=lora"),
            ("exact", "numerics=exact"),
            ("dp 2", "parallelism.world_size=2"),
            ("dp 2 with 4 mini-batches", "parallelism.world_size=2", "train.minibatches=4"),
            ("tp 2", "parallelism=tp2"),
            ("pp 2", "parallelism=pp2"),
            ("cp 2", "parallelism=cp2"),
        )
    },
    "episodes, 3 steps": _by_command(_episodes()),
    "eval, 1,000 prompts": _by_command(_held_out, "eval"),
    "rlexp.evaluate, 1,000 prompts": _by_api("evaluate({config})", _held_out),
    "generate, 1,000 prompts": lambda i, n: rlexp(
        "generate", *_settings(i, 1000 * n), "--out", f"samples_{n}.jsonl"
    ),
    "rlexp.generate, 1,000 prompts": _by_api(
        "generate({config}, out='generated_{scale}.jsonl')", lambda i, n: _settings(i, 1000 * n)
    ),
    "serve, 100 requests": lambda i, n: rlexp(
        "serve", f"model.name={i.model()}", "--port=0", until="http://", requests=100 * n
    ),
    "floor: 3 steps with no save, 14M": partial(_saving, every=0),
    "save at each of 3 steps, 14M": partial(_saving, every=1),
    "resume for a step, 14M": lambda _, n: rlexp(f"resume=saved_1_{n}", "train.steps=4"),
    "export, 14M": lambda _, n: rlexp("export", f"saved_1_{n}", f"export_{n}"),
    "rlexp.export_model, 14M": lambda _, n: python(
        f"import rlexp; rlexp.export_model('saved_1_{n}', 'exported_{n}')"
    ),
    "first step of 20 seeds": lambda i, n: rlexp(
        *_seeds(20 * n), f"model.name={i.model('135M')}", "eval.every=0", until="step  1/"
    ),
    "sweep of 2 seeds": lambda i, n: rlexp(*_seeds(2 * n), *_held_out(i, 1), "train.steps=2"),
    "sweep at tp 2 of 1 seed": lambda i, n: rlexp(
        *_seeds(n), *_settings(i, 100), "train.steps=2", "parallelism=tp2"
    ),
    "report, 20 runs": lambda i, n: rlexp("report", i.sweep(20 * n)),
    "rlexp.compare, 20 runs": lambda i, n: python(
        f"import rlexp; rlexp.compare({str(i.sweep(20 * n))!r})"
    ),
    "runs, 20 runs": lambda i, n: rlexp("runs", i.sweep(20 * n)),
    "prompts, 5,000": lambda i, n: rlexp("prompts", i.sweep(2, 5000 * n) / "0"),
}
