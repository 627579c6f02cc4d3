import pytest

from tests.differential import edits
from tests.differential.verbs import VERBS, Tally, try_seed

SEEDS = range(40)
EDITED_SEEDS = range(12)


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    tally, folder = Tally(), tmp_path_factory.mktemp("models")
    for seed in SEEDS:
        try_seed(seed, folder, tally)
    return tally


@pytest.mark.slow
@pytest.mark.parametrize("verb", [verb.__name__ for verb in VERBS])
def test_no_result_is_wrong_without_a_mark(tally, verb):
    assert [(seed, what) for own, seed, what in tally.wrong if own == verb] == []
    # Marking or refusing everything would be no way to pass.
    assert (
        tally.counts[verb, "right"] > tally.counts[verb, "marked"] + tally.counts[verb, "refused"]
    )


@pytest.fixture(scope="module")
def edits_tally(tmp_path_factory):
    tally, folder = Tally(), tmp_path_factory.mktemp("edited")
    for seed in EDITED_SEEDS:
        edits.try_seed(seed, folder, tally)
    return tally


@pytest.mark.slow
@pytest.mark.parametrize("verb", [verb.__name__ for verb in edits.VERBS])
def test_no_export_or_edit_writes_a_wrong_program(edits_tally, verb):
    assert [(seed, what) for own, seed, what in edits_tally.wrong if own == verb] == []
    assert edits_tally.counts[verb, "right"]
