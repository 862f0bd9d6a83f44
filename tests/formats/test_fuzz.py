"""A short run of the fuzzer of readers, and damage that mutation is unlikely to find."""

import flatbuffers
import pytest
from fuzz_readers import attempt, make_ptes, originals

from ethosc.errors import InputError
from ethosc.runtime import read_program


def test_mutants_run_or_are_refused():
    corpus = originals(make_ptes())
    outcomes = {attempt(corpus, seed) for seed in range(450)}
    kinds = (".pte", ".tflite", "commands")
    assert outcomes == {(kind, outcome) for kind in kinds for outcome in ("ran", "refused")}


def test_a_small_file_cannot_pose_as_a_huge_one():
    """Ten thousand methods that are all one table, with a name of 100 kB."""
    builder = flatbuffers.Builder()

    def table(field, reference):
        builder.StartObject(field + 1)
        builder.PrependUOffsetTRelativeSlot(field, reference, 0)
        return builder.EndObject()

    method = table(0, builder.CreateString("x" * 100_000))
    builder.StartVector(4, 10_000, 4)
    for _ in range(10_000):
        builder.PrependUOffsetTRelative(method)
    builder.Finish(table(1, builder.EndVector()), b"ET12")
    with pytest.raises(InputError, match="far more data than it holds"):
        read_program(bytes(builder.Output()))
