"""The [budget] table, as people write it."""

import pytest

from offsite.config.keys import Budget
from offsite.config.reference.descriptions import BUDGET_DESCRIPTIONS
from offsite.config.reference.schema import json_schema
from offsite.shared.errors import UsageError


def test_each_file_keeps_its_own_budget(configure):
    config = configure('[Budget]\nGPU-hours = "1.5"\nper = "1d"', user="[budget]\ncost = 20.50\nlive_runs = 0")
    assert list(config.budgets.values()) == [Budget(cost=20.5, live_runs=0), Budget(gpu_hours=1.5, per=86400)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[budget]\ngpu_hour = 3", "Did you mean `gpu_hours`"),
        ("[budget]\ngpu_hours = -1", "0 or more"),
        ("[budget]\ngpu_hours = nan", "0 or more"),
        ("[budget]\ngpu_hours = true", "not a number"),
        ('[budget]\ncost = "$50"', "`cost`: '$50' is not a number"),
        ("[budget]\nlive_runs = 1.5", "whole number"),
        ("[budget]\ncost = 1\nper = 7", "has no unit"),
        ('[budget]\ncost = 1\nper = "0s"', "`per`"),
        ('[budget]\ncost = 1\nper = "month"', "not a length of time"),
        ("budget = 100", "must be a table"),
        ("[[budget]]\ncost = 1", "must be a table"),
        ("gpu_hours = 100", "under [budget]"),
        ("[jobs.train.budget]\ncost = 1", "for the whole project"),
        ("[targets.lab]\ngpu_hours = 1", "for the whole project"),
    ],
)
def test_a_bad_budget_is_refused_with_its_file(configure, text, words):
    with pytest.raises(UsageError) as caught:
        configure(text)
    assert words in str(caught.value) and "offsite.toml" in str(caught.value)


def test_a_period_without_a_limit_is_named(configure):
    config = configure('[budget]\nper = "1d"')
    assert not config.budgets and "sets no limit" in config.notices[0]


def test_the_schema_has_every_key():
    keys = json_schema()["properties"]["budget"]["properties"]
    assert keys.keys() == BUDGET_DESCRIPTIONS.keys() == set(Budget.__struct_fields__)
