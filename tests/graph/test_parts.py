"""Small values are not rounded to the range of large ones that they are only stored beside."""

import pytest
import torch
from witness import U55, built, check, outputs_of, samples_for, sqnr


def joined(x):
    return torch.cat([x[:, :4] * 200, x[:, 4:].sigmoid()], 1)


@pytest.mark.parametrize(
    "scores",
    [
        lambda x: joined(x)[:, 4:],
        lambda x: joined(x)[:, 5::2],
        lambda x: joined(x).mT.split([4, 8], -1)[1],
        lambda x: joined(x).flatten(1)[:, 80:],
        lambda x: torch.cat([joined(x), joined(x * 2)], 2)[..., 3:20][:, 7],
        lambda x: torch.stack([x * 200, x.sigmoid()], 2).unbind(2)[1],
    ],
)
def test_a_slice_of_a_concatenation_has_its_own_range(scores):
    check(lambda x: (scores(x), joined(x)), (1, 12, 16), db=33)


def test_what_follows_a_cpu_op_is_joined_in_float():
    def head(x):
        boxes = (x * 200).sort(1).values
        return torch.cat([boxes[..., None], x.sigmoid()[..., None]], -1).flatten(0, 1)

    *samples, unseen = samples_for((4, 16), count=9)
    result = built(head, samples)
    assert result.report.delegates == 1
    assert sqnr(head(*unseen)[:, 1], outputs_of(result, U55, [unseen])[0][0][:, 1]) > 35
