"""How a share is written."""

import pytest

from offsite.config.keys import GpuRequest
from offsite.config.units import parse_gpus
from offsite.shared.errors import UsageError
from offsite.shared.shares import how_many


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (0.25, (1, None, 0.25)),
        (" .5 ", (1, None, 0.5)),
        ("A100 : 0.5", (1, "a100", 0.5)),
        ("gpu:4090:1/3", (1, "4090", 0.3333)),
        (0.29, (1, None, 0.29)),
        (1.0, (1, None)),
        ("a100:2.0", (2, "a100")),
        ("0.0", (0, None)),
    ],
)
def test_a_share_is_read(written, meant):
    assert parse_gpus(written) == GpuRequest(*meant)


@pytest.mark.parametrize("written", [1.5, "a100:3/2", 0.0001, 1e-07, -0.5, "1/0", "25%", "0,25", "a100:0.0", "a:b:0.5"])
def test_what_is_no_share_is_refused(written):
    with pytest.raises(UsageError):
        parse_gpus(written)


def test_shares_that_are_meant_to_fill_a_card_fit_on_it():
    fits = {"1/3": 3, "0.33": 3, "0.34": 2, "0.16667": 6, "0.1": 10, "1/7": 7, "0.01": 100}
    assert {text: how_many(parse_gpus(text).fraction) for text in fits} == fits
