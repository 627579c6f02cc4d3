import copy
import pickle
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import pt2kit
from tests import models
from tests.files import ARCHIVES, written
from tests.models import Lambda, randn


def again(program):
    return pickle.loads(pickle.dumps(program))


@pytest.mark.parametrize("name", ["2.2/tied", "2.8/stateful", "2.13/cond", "2.13/dynamic"])
def test_a_pickle_is_the_whole_program_and_outlives_the_file(name, tmp_path):
    original = ARCHIVES / f"torch-{name}.pt2"
    path = shutil.copy(original, tmp_path / "m.pt2")
    data = pickle.dumps(pt2kit.load(path))
    path.unlink()
    assert written(pickle.loads(data)) == written(original)


@pytest.mark.slow
def test_any_program_gives_eagers_result_after_pickling(convnet_file):
    model, args = models.convnet()
    loaded = pt2kit.load(convnet_file.read_bytes())
    live = pt2kit.load(torch.export.export(model, args))
    for program in (loaded, live, pt2kit.rename(live, {"x": "image"}), pt2kit.decompose(loaded)):
        pt2kit.run(program)  # Its caches must not get in the way.
        torch.testing.assert_close(pt2kit.run(again(again(program))), model(*args))
    part = pt2kit.extract(loaded, "stem")
    assert torch.equal(pt2kit.run(again(part)), model.stem(*args))
    assert copy.copy(loaded) is loaded


def test_live_views_of_one_storage_stay_views():
    base = torch.zeros(4)
    model = Lambda(lambda m, x: (m.whole.add_(x), m.half_of + 0)[1], whole=base, half_of=base[2:])
    program = pt2kit.load(torch.export.export(model, (randn(4),)))
    assert torch.equal(pt2kit.run(again(program), (randn(4),)), randn(4)[2:])


class Outputs:
    def __init__(self, program):
        self.program = program

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return pt2kit.run(self.program).detach()


@pytest.mark.slow
def test_a_program_reaches_a_spawned_worker(convnet_file):
    model, args = models.convnet()
    dataset = Outputs(pt2kit.load(convnet_file))
    (output,) = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(output, model(*args))
