"""The submodules of `to_module` are what tools expect of torch.nn's own."""

import copy
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import pt2kit
from tests import models
from tests.files import program_of, saved, with_graph
from tests.models import Lambda, assert_identical, randn

ANY_BATCH = ({0: torch.export.Dim("batch")},)


def classifier(inplace=False):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace),
        nn.MaxPool2d(3, 2, 1),
        nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.LeakyReLU(0.2, inplace), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(16, 8),
        nn.ReLU(inplace),
        nn.Dropout(0.3),
        nn.LayerNorm(8),
        nn.Linear(8, 3),
        nn.Softmax(1),
    ).eval()


def sequence_model():
    def forward(m, x):
        for layer in m.layers:
            x = layer(x)
        return m.rnn(x)[0]

    layers = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8), nn.InstanceNorm1d(3)])
    return Lambda(forward, layers=layers, rnn=nn.LSTM(4, 4)).eval()


BUILDERS = {
    "classifier": lambda: (classifier(), randn(2, 3, 8, 8)),
    "sequence": lambda: (sequence_model(), randn(2, 3, 4)),
}


@pytest.fixture(scope="module", params=BUILDERS)
def exported(request):
    model, x = BUILDERS[request.param]()
    return model, program_of(model, (x,)), x


def test_torchs_classes_pass_isinstance(exported):
    model, program, _ = exported
    ours = pt2kit.to_module(program)
    for path, module in list(model.named_modules())[1:]:
        public = nn.Linear if path.endswith("out_proj") else type(module)
        assert isinstance(ours.get_submodule(path), public), path


def test_it_survives_printing_copying_and_loading(exported):
    model, program, x = exported
    ours = pt2kit.to_module(program)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert repr(other) == repr(ours)
        assert list(map(type, other.modules())) == list(map(type, ours.modules()))
        other.eval().double().load_state_dict(dict(model.state_dict()))
        torch.testing.assert_close(other(x.double()), copy.deepcopy(model).double()(x.double()))
    torch.testing.assert_close(ours(x), model(x))


def test_a_copy_has_hooks_of_its_own():
    ours, fired = pt2kit.to_module(program_of(classifier(), (randn(2, 3, 8, 8),))), []
    other = copy.deepcopy(ours)
    other[2].register_forward_hook(lambda module, *_: fired.append(module))
    for module in (ours, other):
        module(randn(2, 3, 8, 8))
    assert fired == [other[2]]
    with pytest.raises(pt2kit.Error, match="baked"):
        other[2].train()


def test_layers_print_with_the_originals_settings():
    model = classifier(inplace=True)
    ours = pt2kit.to_module(program_of(model, (randn(2, 3, 8, 8),)))
    assert list(map(repr, ours)) == list(map(repr, model))
    assert ours[0].bias is None


@pytest.mark.slow
@pytest.mark.parametrize("decompose", [False, True])
def test_every_setting_that_is_there_is_the_originals(decompose):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.ConvTranspose1d(4, 6, 2, stride=2, groups=2),
        nn.GroupNorm(2, 6, eps=1e-3),
        nn.MaxPool1d(3, 2, ceil_mode=True),
        nn.AvgPool1d(2),
        nn.ELU(0.5),
        nn.CELU(2.0),
        nn.GELU("tanh"),
        nn.Softplus(2.0),
        nn.AdaptiveAvgPool1d(2),
    ).eval()
    ours = pt2kit.to_module(program_of(model, (randn(2, 3, 16),), decompose=decompose))
    for own, layer in zip(ours, model, strict=True):
        names = [name for name in vars(own) if name in vars(layer) and name[0] != "_"]
        assert {n: vars(own)[n] for n in names} == {n: vars(layer)[n] for n in names}
    assert (ours[1].out_channels, ours[3].kernel_size) == (6, 3)


def test_a_changed_setting_is_not_ignored_in_silence():
    ours = pt2kit.to_module(program_of(classifier(), (randn(2, 3, 8, 8),)))
    ours[1].eps = 1.0
    with pytest.raises(pt2kit.Error, match="'eps' of '1' changed"):
        ours(randn(2, 3, 8, 8))


def test_switching_inplace_off_lets_backward_hooks_work():
    x, seen = randn(2, 3, 8, 8), []
    model = classifier(inplace=True)
    for module in (pt2kit.to_module(program_of(model, (x,))), model):
        module[2].inplace = False
        module[2].register_full_backward_hook(lambda _, given, __: seen.append(given))
        module(x)[:, 0].sum().backward()
    torch.testing.assert_close(*seen)


def test_a_class_name_in_a_file_is_never_imported():
    def rename(graph):
        for node in graph["nodes"]:
            stack = node["metadata"]["nn_module_stack"]
            node["metadata"]["nn_module_stack"] = stack.replace(
                "torch.nn.modules.activation", "this"
            )

    data = saved(torch.export.export(nn.Sequential(nn.ReLU()), (randn(2),)))
    ours = pt2kit.to_module(pt2kit.load(with_graph(data, rename)))
    assert type(ours[0]).__name__ == "ReLU"
    assert not isinstance(ours[0], nn.ReLU) and "this" not in sys.modules


ATTRIBUTED = {
    "plain": classifier,
    "in place": lambda: classifier(inplace=True),
    "reused": lambda: models.convnet()[0],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Setting")
@pytest.mark.parametrize("options", [{}, {"decompose": True}, {"any_batch": True}], ids=str)
@pytest.mark.parametrize("name", ATTRIBUTED)
def test_captums_rules_give_what_they_do_on_the_original(name, options):
    attr = pytest.importorskip("captum.attr")
    model, x = ATTRIBUTED[name](), randn(2, 3, 8, 8).requires_grad_()
    if options.get("any_batch"):
        ours = pt2kit.to_module(program_of(model, (x.detach(),)), any_batch=True)
    else:
        ours = pt2kit.to_module(
            program_of(model, (x.detach(),), dynamic_shapes=ANY_BATCH, **options)
        )
    plain = attr.Saliency(model).attribute(x, target=0, abs=False)
    for method in (attr.GuidedBackprop, attr.Deconvolution, attr.DeepLift):
        if (name, method) == ("reused", attr.DeepLift):
            for module in (copy.deepcopy(model), ours):
                with pytest.raises(RuntimeError, match="more than once"):
                    method(module).attribute(x, target=0)
            continue
        expected = method(model).attribute(x, target=0)
        assert not torch.allclose(expected, plain)
        torch.testing.assert_close(method(ours).attribute(x, target=0), expected)


class Features(Dataset):
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.module(randn(2, 3, 8, 8)).detach()


@pytest.mark.slow
def test_it_reaches_a_spawned_worker(convnet_file):
    ours = pt2kit.to_module(pt2kit.load(convnet_file))
    ours.head.bias.data += 1
    dataset = Features(ours)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert_identical(list(loader), [dataset[0]])
