"""Grades a batch from several sources of dataset.mix, each with its own reward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean

from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import Grader, Grades, merged_metrics, start_grader
from rlexp.rewards.recipe import ModelName, Recipe
from rlexp.rewards.scorer import Scorer


class MixedGrader:
    def __init__(self, graders: Mapping[str, Grader]) -> None:
        self._graders = graders

    def grade(
        self,
        batch: Sequence[Submission],
        step: int,
        per_call: int | None = None,
        group: int = 1,
        *,
        trains: bool = True,
    ) -> Grades:
        """Grades each source's rows separately, so a function sees only that source's columns."""
        grades, gradings = Grades.blank(len(batch)), []
        for name, grader in self._graders.items():
            if not (places := [i for i, each in enumerate(batch) if each.item.source == name]):
                continue
            own = grader.grade(
                [batch[place] for place in places], step, per_call, group, trains=trains
            )
            for index, place in enumerate(places):
                grades.rewards[place], grades.extras[place] = own.rewards[index], own.extras[index]
                grades.parts[place] = own.parts[index]
            score = (
                {f"source/{name}/reward": own.metrics["reward"]} if "reward" in own.metrics else {}
            )
            gradings.append((len(places), own.metrics | score))
        grades.metrics.update(merged_metrics(gradings))
        if rewards := [reward for reward in grades.rewards if reward is not None]:
            grades.metrics["reward"] = fmean(rewards)
        return grades


@contextmanager
def start_graders(
    recipe: Recipe, steps: int, models: Mapping[ModelName, Scorer] | None = None
) -> Iterator[Grader | MixedGrader]:
    """Starts the graders. Sources with equal rewards share one, as a reward may hold a model."""
    with ExitStack() as stack:
        distinct = dict.fromkeys(recipe.mix.values() or [recipe])
        started = {
            each: stack.enter_context(start_grader(each, steps, models)) for each in distinct
        }
        by_source = {name: started[each] for name, each in recipe.mix.items()}
        yield MixedGrader(by_source) if by_source else started[recipe]
