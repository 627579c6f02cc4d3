"""A job resumes a store only if it would have written the same."""

import pytest
import torch
from torch.testing import assert_close

import pt2kit
from pt2kit._interpret.record.batch_capture import RowObjective
from pt2kit._interpret.record.cluster import actor_count
from pt2kit._interpret.record.shards import describe
from tests.interpret.record.cases import contents, convnet, images

WEIGHTS = torch.ones(5)


def weighted(output, batch):
    return output @ WEIGHTS


def scaled(activation, gradient, batch):
    return activation.flatten(1)[:, :5] * WEIGHTS


@pytest.mark.parametrize("source", [lambda: images(8), lambda: iter(images(8))])
@pytest.mark.parametrize(
    "options", [{"grad_of": weighted}, {"grad_of": weighted, "stats": True}, {"pool": scaled}]
)
def test_a_change_in_what_a_function_reads_is_refused(tmp_path, monkeypatch, options, source):
    def record():
        settings = {"select": "stem", "batch_size": 2, "shard_size": 2, **options}
        return pt2kit.record(convnet()[1], source(), tmp_path, **settings)

    record()
    whole = contents(tmp_path)
    for index in (0, 3):  # As several ranks may leave it.
        (tmp_path / f"shard-00000{index}.safetensors").unlink()
    left = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "WEIGHTS", torch.tensor([1, 1, 1, 1, 1.01]))
        with pytest.raises(pt2kit.Error, match="this job gives another"):
            record()
    assert contents(tmp_path) == left
    record()
    assert contents(tmp_path) == whole


def test_a_sample_that_changed_in_the_middle_is_refused(tmp_path):
    data, options = images(8), {"select": "head", "batch_size": 2, "shard_size": 2}
    pt2kit.record(convnet()[1], data, tmp_path, **options)
    data[3] += 1
    with pytest.raises(pt2kit.Error, match="the data differs.*shard-000001"):
        pt2kit.record(convnet()[1], data, tmp_path, **options)


def test_the_commands_functions_have_the_hashes_that_stores_hold():
    """The hashes are those that the release with store version 1 wrote."""
    from pt2kit._data import user_code

    assert describe(RowObjective(convnet()[1], "output[:,1]")) == "function:08ba2b3ac87b437d"
    assert describe(user_code.function("operator:mul")) == "function:2b2f6ccd3a42f016"


def test_an_objective_finds_the_rows_of_a_time_first_output(pt2):
    from tests.files import saved
    from tests.models import Lambda, randn

    model, x = Lambda(lambda _, x: x.transpose(0, 1) * 2), randn(3, 3, 3)
    with open("m.pt2", "wb") as file:
        file.write(saved(torch.export.export(model, (x,))))
    torch.save(x, "x.pt")
    options = ["--select", "input:*", "--grad", "output[1]"]
    pt2("capture", "m.pt2", "--dataset", "x.pt", "-o", "acts", *options)
    assert_close(pt2kit.open_store("acts").losses[:], x[:, 1].sum(1) * 2)


def test_a_cluster_that_has_yet_to_scale_up_is_waited_for():
    with pytest.warns(UserWarning, match="no GPU yet"):
        assert actor_count({"CPU": 4}, 8, gpu=True, is_local=False) == 8
    assert actor_count({"CPU": 4, "GPU": 2}, None, gpu=True, is_local=False) == 2
    with pytest.raises(pt2kit.Error, match="no GPU"):
        actor_count({"CPU": 4}, 8, gpu=True, is_local=True)
