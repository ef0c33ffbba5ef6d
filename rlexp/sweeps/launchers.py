"""Hydra's launchers, such as joblib and submitit, which run a sweep's jobs in other processes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.files.redaction import is_secret_variable, secret_values
from rlexp.plan.compose import explained_hydra_errors, own_hydra, quoted
from rlexp.sweeps.jobs import Member

MULTIRUN = "multirun.yaml"


def is_launcher_override(override: str) -> bool:
    return override.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def runs_here(launcher: Any) -> bool:
    """Says whether a launcher's settings are those of Hydra's own, which calls the jobs in turn."""
    return not launcher or launcher["_target_"].endswith(".BasicLauncher")


def check_launcher(launcher: Any, config: Config, variables: Iterable[str] = ()) -> None:
    """Refuses what a launcher would get wrong. `variables` are those of hydra.job.env_set."""
    if config.cluster.parallel_jobs != 1:
        raise UsageError(
            "The launcher decides how many jobs run at once, so cluster.parallel_jobs must be 1. "
            "To have rlexp decide, use hydra/launcher=basic."
        )
    if "submitit" in launcher["_target_"] and (
        any(secret_values(asdict(config))) or any(map(is_secret_variable, variables))
    ):
        raise UsageError(
            "submitit would store the settings, with their secrets, in the sweep's .submitit "
            "folder. Export a secret as a variable instead, such as HF_TOKEN."
        )
    shares = "joblib" in launcher["_target_"] and launcher["n_jobs"] != 1
    if shares and not config.cluster.address and _takes_gpus(config):
        raise UsageError(
            "joblib's jobs would all take the same GPUs. cluster.parallel_jobs=auto, in place of "
            "the launcher, gives each job its own."
        )


def _takes_gpus(config: Config) -> bool:
    if config.cluster.device != "auto":
        return config.cluster.device == "cuda"
    import torch

    return torch.cuda.device_count() > 0


def saved_hydra_settings(sweep: Path) -> dict[str, Any]:
    """Returns Hydra's own settings as the sweep was started with them, if it still has them."""
    try:
        return yaml.safe_load((sweep / MULTIRUN).read_bytes())["hydra"]
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, KeyError, TypeError):
        raise UsageError(f"{sweep / MULTIRUN} is damaged: it has no settings of Hydra.") from None


def launcher_for_resume(sweep: Path, overrides: Sequence[str]) -> DictConfig | None:
    """Returns a config that holds the sweep's launcher, or None if its jobs are to run here."""
    saved = saved_hydra_settings(sweep)
    is_new = any(override.startswith("hydra/launcher=") for override in overrides)
    # The jobs have their folders already, so Hydra is to write nothing.
    places = [f"hydra.sweep.dir={quoted(str(sweep))}", "hydra.sweep.subdir=."]
    places += ["hydra.output_subdir=null", *(overrides if is_new else ())]
    with explained_hydra_errors(), own_hydra(saved_config_dirs(saved)):
        config = hydra.compose("config", places, return_hydra_config=True)
        if saved and not is_new:
            with open_dict(config.hydra):
                del config.hydra["launcher"]
                config.hydra.launcher = saved["launcher"]
            for each in OverridesParser.create().parse_overrides(list(overrides)):
                OmegaConf.update(config, each.key_or_group, each.value(), force_add=each.is_add())
    return None if runs_here(config.hydra.launcher) else config


def saved_config_dirs(saved: dict[str, Any]) -> list[Path]:
    """Returns the user's own folders of configs that a sweep was composed from."""
    sources = saved.get("runtime", {}).get("config_sources", ())
    files = (Path(each["path"]) for each in sources if each["schema"] == "file")
    return [folder for folder in files if folder.is_dir()]


def launch(config: DictConfig, members: Sequence[Member]) -> None:
    """Hands jobs that exist already to the launcher in `config`, and waits for them."""
    with own_hydra(saved_config_dirs(saved_hydra_settings(members[0].sweep))):
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
        task = partial(_run_own_member, members)
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        for result in launcher.launch([[] for _ in members], initial_job_idx=0):
            _ = result.return_value  # It raises what the job raised.


def _run_own_member(members: Sequence[Member], _: DictConfig) -> None:
    members[HydraConfig.get().job.num].run_launched()
