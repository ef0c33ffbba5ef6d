"""A saved wandb workspace that compares layouts."""

import os
from typing import Any

from rlexp.errors import RunError, first_line

_SECTIONS = {
    "Reward": ("train/reward", "validation/reward", "train/truncation_rate"),
    "Generator against trainer": (
        "train/token_mult_prob_error",
        "train/max_seq_mult_prob_error",
        "train/gen_kl_error",
    ),
    "Training": ("train/loss", "train/grad_norm", "timing/step"),
}


def dashboard(entity: str, project: str, key: str) -> Any:
    """Runs with the same value of the setting `key` become one line, with their range as a band."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def plot(metric: str) -> Any:
        return panels.LinePlot(
            title=metric,
            x="step",
            y=[metric],
            groupby=panels.Config(key),
            groupby_aggfunc="max" if metric.endswith("error") else "mean",  # a mean hides a spike
            groupby_rangefunc="minmax",
            aggregate=True,
        )

    sections = [
        workspaces.Section(name=name, panels=list(map(plot, metrics)), is_open=True)
        for name, metrics in _SECTIONS.items()
    ]
    return workspaces.Workspace(entity, project, name=f"rlexp by {key}", sections=sections)


def publish_dashboard(entity: str, project: str, key: str) -> str:
    """Returns its address."""
    workspace = dashboard(entity, project, key)
    try:
        return str(workspace.save().url)
    except Exception as error:  # noqa: BLE001 - the client has many kinds
        raise RunError(
            f"wandb did not save the dashboard ({first_line(error)}). Run `wandb login`, and check "
            f"that the project {entity}/{project} exists."
        ) from None
