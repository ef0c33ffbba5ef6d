from functools import cache

import pytest

from tests.vision import models


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """Saves a tiny vision-language model of a family, once."""

    @cache
    def saved(family="idefics3", seed=0):
        return models.save(tmp_path_factory.mktemp(family), family, seed)

    return saved
