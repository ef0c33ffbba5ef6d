"""Surveys which layouts each family of transformers takes, and prints the table of docs/models.md.

    python -m benchmarks.families [FAMILY ...]

It takes every causal family that has a plan for tensor parallelism in transformers, at its default
sizes, and asks what `rlexp plan` asks. So each answer has been checked against stock transformers.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from rlexp.config.schema import ParallelismConfig
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.source import build_model, silence_libraries
from rlexp.plan.models import LayoutError, fitted


def families(names: list[str]) -> Iterator[PreTrainedConfig]:
    for kind in sorted(MODEL_FOR_CAUSAL_LM_MAPPING.keys(), key=lambda kind: kind.model_type):
        if names and kind.model_type not in names:
            continue
        try:
            if (config := kind()).get_text_config().base_model_tp_plan or names:
                with torch.device("meta"):
                    build_model(config, trust_remote_code=False)
                yield config
        except Exception:  # noqa: BLE001 - transformers cannot build it at its defaults.
            continue


def verdict(config: PreTrainedConfig) -> tuple[str, str]:
    """Returns the row of the table that a family belongs in, and any detail."""
    try:
        spec = fitted(ModelSpec("", packed=True), config, ParallelismConfig.of(tp=2))
    except LayoutError as error:
        return "Data parallelism only", error.fault
    if not spec.packed:
        return "Not packed: data, tensor and expert parallelism", ", ".join(sorted(spec.whole))
    try:
        fitted(spec, config, ParallelismConfig.of(pp=2))
    except LayoutError as error:
        return "Every layout but a pipeline", error.fault
    return "Every layout" + ", with some blocks whole" * bool(spec.whole), ", ".join(spec.whole)


def main() -> None:
    silence_libraries()
    warnings.simplefilter("ignore")
    rows = defaultdict[str, list[str]](list)
    for config in families(sys.argv[1:]):
        row, detail = verdict(config)
        rows[row].append(config.model_type)
        print(f"{config.model_type}: {row}. {detail}", file=sys.stderr)
    print("| What it takes | Count | Families |\n|---|---|---|")
    for row, names in sorted(rows.items(), key=lambda pair: -len(pair[1])):
        print(f"| {row} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
