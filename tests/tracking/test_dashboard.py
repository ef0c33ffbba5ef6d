import json

from rlexp.tracking.wandb_dashboard import dashboard


def test_the_dashboard_groups_reward_and_error_by_the_setting():
    """Reads the view as the client would send it."""
    view = dashboard("team", "project", "parallelism.tp_size")._to_model()
    spec = json.loads(view.spec.model_dump_json(by_alias=True))
    sections = spec["section"]["panelBankConfig"]["sections"]
    panels = {p["config"]["metrics"][0]: p["config"] for s in sections for p in s["panels"]}
    for metric, statistic in (("train/reward", "mean"), ("train/token_mult_prob_error", "max")):
        assert panels[metric]["groupBy"] == "parallelism.value.tp_size"
        assert (panels[metric]["xAxis"], panels[metric]["groupAgg"]) == ("step", statistic)
