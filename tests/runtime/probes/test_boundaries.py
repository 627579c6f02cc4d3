"""What a call took and returned is right, or marked."""

import copy
import warnings

import pytest
import torch
from torch import nn

import pt2kit
from tests.differential import eager
from tests.files import program_of, written
from tests.models import assert_identical, randn

X = randn(2, 3, 4)
MODES = pytest.mark.parametrize("options", [{}, {"strict": True}, {"decompose": True}], ids=str)


class Caller(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.stem, self.inner = nn.Linear(4, 4), inner
        self.query = nn.Parameter(randn(2, 3, 4, seed=5))


class QueryFirst(Caller):
    def forward(self, x):
        return self.inner(self.query, self.stem(x))


class QueryLast(Caller):
    def forward(self, x):
        return self.inner(self.stem(x), self.query)


class ScaledQueryFirst(Caller):
    def forward(self, x):
        return self.inner(self.query * 2, self.stem(x))


class TwoActivations(Caller):
    def forward(self, x):
        return self.inner(self.stem(x), x.sin())


class WithSetting(Caller):
    def forward(self, x, scale=2.0):
        return self.inner(self.stem(x), scale)


class Plain(Caller):
    def forward(self, x):
        h = x.cos()
        h = self.inner(h)
        return self.stem(h)


class Residual(Caller):
    def forward(self, x):
        h = x.cos()
        return self.inner(h) + h


class Dropping(Caller):
    def forward(self, x):
        h = x.cos()
        self.inner(h)
        return h * 2


class UsingSecond(Caller):
    def forward(self, x):
        both = self.inner(x)
        second = both[-1]
        return second * 2


class Unpacking(Caller):
    def forward(self, x):
        _, second = self.inner(x)
        return second * 2


class Product(nn.Module):
    def forward(self, a, b):
        return a.sin() * b


class ByType(nn.Module):
    def forward(self, like, positions):
        return positions.cos().to(like.dtype)


class ByShape(nn.Module):
    def forward(self, like, positions):
        width = like.shape[-1]
        return positions * width


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2, 3, 4))

    def forward(self, x):
        self.average.mul_(0.9).add_(x.detach() * 0.1)
        return x


class Bump(nn.Module):
    def forward(self, x):
        x[..., :2] += 1
        return x


class Consume(nn.Module):
    def forward(self, x):
        x.mul_(3)
        return x.sin()


class Backbone(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.body, self.pool = nn.Linear(4, 4), pool

    def forward(self, x):
        features = self.body(x)
        return features, self.pool(features)


def captured(model, select, **options):
    program = program_of(copy.deepcopy(model), (X,), **options)
    return pt2kit.capture(program, (X,), select=select), eager.observe(model, X).first


@MODES
@pytest.mark.parametrize("caller", [QueryFirst, QueryLast])
def test_a_weight_that_is_passed_by_name_has_its_place(caller, options):
    model = caller(Product())
    trace, _ = captured(model, "inner#in*", **options)
    torch.testing.assert_close(
        list(trace.activations.values()), eager.observe(model, X).arguments["inner"]
    )
    assert trace.ambiguous == ()


@MODES
@pytest.mark.parametrize(
    ("caller", "inner"),
    [(ScaledQueryFirst, Product), (TwoActivations, ByType), (TwoActivations, ByShape)],
)
def test_a_first_argument_that_the_graph_hides_is_marked(caller, inner, options):
    assert captured(caller(inner()), "inner#in0", **options)[0].ambiguous == ("inner#in0",)


@pytest.mark.parametrize(("caller", "inner"), [(QueryFirst, Product), (TwoActivations, ByType)])
def test_a_stripped_file_is_marked_from_the_graph_alone(caller, inner):
    program = pt2kit.load(written(program_of(caller(inner()), (X,)), strip=True))
    assert pt2kit.capture(program, (X,), select="inner#in0").ambiguous == ("inner#in0",)


@pytest.mark.parametrize(
    ("caller", "inner"), [(ScaledQueryFirst, Product), (TwoActivations, ByType)]
)
def test_a_patch_on_a_likely_wrong_input_is_refused(caller, inner):
    with pytest.raises(pt2kit.Error, match="ambiguous"):
        pt2kit.capture(program_of(caller(inner()), (X,)), replace={"inner#in0": torch.neg})


def test_a_patch_on_a_likely_right_input_is_made_and_marked():
    model = WithSetting(Product())
    with pytest.warns(UserWarning, match="'inner#in0'") as caught:
        trace = pt2kit.capture(
            program_of(model, (X,)), select=[], replace={"inner#in0": eager.change}
        )
    assert trace.ambiguous == ("inner#in0",)
    assert caught[-1].filename == __file__
    torch.testing.assert_close(trace.output, eager.patched(model, X, "inner#in0"))


@MODES
def test_a_module_that_updates_a_buffer_returns_its_input(options):
    model = Plain(Average())
    trace, truth = captured(model, "inner", **options)
    assert_identical(trace.activations["inner"], truth["inner"])
    assert trace.ambiguous == ("inner",)
    program = program_of(copy.deepcopy(model), (X,), **options)
    assert pt2kit.compare(model, program, steps=[X, X * 2]).ok
    assert pt2kit.compare(program, model, (X,)).ok


def test_a_module_that_updates_its_buffer_twice_is_not_blamed():
    average = Average()
    model = nn.Sequential(Plain(average), nn.Tanh(), average)
    assert pt2kit.compare(model, program_of(copy.deepcopy(model), (X,)), (X,)).ok


@MODES
@pytest.mark.parametrize(
    "pool",
    [lambda h: h.mean(1), lambda h: h[:, 0].tanh(), nn.AdaptiveAvgPool2d(1)],
    ids=["mean", "first", "layer"],
)
def test_a_backbone_that_pools_its_own_result_is_marked(pool, options):
    assert captured(UsingSecond(Backbone(pool)), "**", **options)[0].ambiguous == ("inner",)


def test_a_result_that_the_caller_unpacks_is_marked():
    assert captured(Unpacking(Backbone(nn.Tanh())), "**")[0].ambiguous == ("inner",)


def test_a_pooling_sequential_is_not_marked():
    inner = nn.Sequential(nn.Linear(4, 4), nn.AdaptiveAvgPool2d((1, 4)))
    assert captured(Plain(inner), ["**", "**#in0"])[0].ambiguous == ()


IN_PLACE = {
    "returns its input": lambda: (Plain(Bump()), "inner"),
    "activation": lambda: (Plain(nn.ELU(inplace=True)), "inner"),
    "returns another": lambda: (Residual(Consume()), "inner"),
    "result dropped": lambda: (Dropping(nn.ELU(inplace=True)), "inner"),
    "nested": lambda: (Residual(nn.Sequential(nn.ELU(inplace=True), nn.Tanh())), "inner.0"),
}


@pytest.mark.filterwarnings("ignore:a hook is on")
@pytest.mark.parametrize("case", IN_PLACE)
def test_a_patch_on_an_in_place_modules_input_acts_as_a_pre_hook(case):
    model, path = IN_PLACE[case]()
    program, expected = program_of(model, (X,)), eager.patched(model, X, f"{path}#in0")
    trace = pt2kit.capture(program, select="output:*", replace={f"{path}#in0": eager.change})
    ours = pt2kit.to_module(program)
    ours.get_submodule(path).register_forward_pre_hook(lambda _, args: eager.change(args[0]))
    outputs = (trace.output, trace.activations["output:output"], ours(X))
    torch.testing.assert_close(outputs, (expected,) * 3)
    assert trace.ambiguous == ()


@pytest.mark.parametrize("case", ["activation", "result dropped", "nested"])
def test_a_patch_on_an_in_place_modules_output_acts_as_a_hook(case):
    model, path = IN_PLACE[case]()
    trace = pt2kit.capture(program_of(model, (X,)), select=[], replace={path: eager.change})
    torch.testing.assert_close(trace.output, eager.patched(model, X, path))


@pytest.mark.parametrize("address", ["inner", "inner#in0"])
def test_a_patch_on_a_tensor_read_under_two_names_is_refused(address):
    program = program_of(Residual(nn.ELU(inplace=True)), (X,))
    with pytest.raises(pt2kit.Error, match="under both names"):
        pt2kit.capture(program, replace={address: eager.change})
    ours = pt2kit.to_module(program)
    ours.inner.register_forward_pre_hook(lambda _, args: eager.change(args[0]))
    with pytest.warns(UserWarning, match="under both names"):
        ours(X)


def test_a_base_that_decomposing_put_in_a_views_place_is_marked():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    trace, truth = captured(model, ["**", "**#in0"], decompose=True)
    wrong = {a for a, tensor in trace.activations.items() if not eager.same(tensor, truth[a])}
    assert wrong <= set(trace.ambiguous)
    assert "0" not in trace.ambiguous


def test_a_hook_warns_only_where_its_tensors_are_a_guess():
    ours = pt2kit.to_module(program_of(TwoActivations(ByType()), (X,)))
    ours.stem.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours(X)
    ours.inner.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="'inner#in0'"):
        ours(X)


def test_a_hook_that_can_never_fire_warns():
    ours = pt2kit.to_module(program_of(Plain(nn.Identity()), (X,)))
    ours.inner.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="never fire"):
        ours(X)


class Aliasing(Caller):
    def forward(self, x):
        h = x.cos()
        skip = h
        h = self.inner(h)
        h = self.stem(h)
        return h + skip


def test_a_patch_on_a_tensor_with_a_third_name_is_marked():
    program = program_of(Aliasing(nn.ELU(inplace=True)), (X,))
    with pytest.warns(UserWarning, match="old name"):
        trace = pt2kit.capture(program, select=[], replace={"inner#in0": eager.change})
    assert trace.ambiguous == ("inner#in0",)


class Branching(Caller):
    def forward(self, x):
        h = torch.cond(x.sum() > 100, lambda t: self.stem(t), lambda t: t.cos(), (x,))
        return self.stem(self.stem(h))


def test_a_call_whose_number_depends_on_a_branch_is_marked_and_not_blamed():
    model = Branching(nn.Identity())
    program = program_of(model, (X,), strict=True)
    assert pt2kit.capture(program, select="stem").ambiguous == ("stem@1", "stem@2")
    with eager.plain_cond():
        assert pt2kit.compare(model, program, (X,)).ok


KEYS = [
    "a b",
    "it's",
    'q"x',
    "a]b",
    "[z]",
    "a,b",
    "a;b",
    "a\\b",
    "a\nb",
    "L['self']",
    "a', 'b",
    "é",
]


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({key: nn.Sequential(nn.Linear(4, 4)) for key in KEYS})

    def forward(self, x):
        for key in KEYS:
            x = self.heads[key](x)
        return x


@pytest.mark.parametrize("strict", [False, True])
def test_odd_keys_of_a_module_dict_give_their_own_addresses(strict):
    trace, truth = captured(Keyed(), "**", strict=strict)
    expected = {a.replace("\\", "\\\\"): t for a, t in truth.items() if "#" not in a}
    assert_identical(dict(trace.activations), expected)


class TwoNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.act = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Sigmoid()
        self.alias, self.other_act = self.block, self.act

    def forward(self, x):
        return self.act(self.block(self.block(x)))


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_module_with_two_names_answers_to_both(is_recorded):
    model = TwoNames().eval()
    program = pt2kit.export(model, (X,)) if is_recorded else program_of(model, (X,))
    trace = pt2kit.capture(program, (X,), select=["alias", "alias.*"])
    assert not trace.ambiguous and not trace.empty
    assert_identical(trace.activations["alias@1"], model.block(model.block(X)))
    assert_identical(trace.activations["alias.1"], model.block(X))
    module, seen = pt2kit.to_module(program), []
    module.alias.register_forward_hook(lambda *call: seen.append(call[2]))
    module(X)
    assert_identical(seen[0], model.block(X))
    if is_recorded:
        assert_identical(
            pt2kit.capture(program, (X,), select="other_act").activations["other_act"], model(X)
        )


@pytest.mark.slow
def test_the_line_that_reads_an_unpacked_result_settles_it():
    import transformers

    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, use_cache=False
    )
    model, ids = transformers.T5Model(config).eval(), torch.arange(6).view(2, 3)
    inputs = {"input_ids": ids, "decoder_input_ids": ids.flip(1)}
    trace, seen = pt2kit.capture(program_of(model, (), inputs), (), inputs), {}
    for path, module in model.named_modules():
        if path.endswith("Attention") or path.split(".")[-2:-1] in (["block"], ["layer"]):
            module.register_forward_hook(lambda _, __, out, path=path: seen.update({path: out}))
    model(**inputs)
    assert not seen.keys() & set(trace.ambiguous)
    for path, output in seen.items():
        torch.testing.assert_close(
            trace.activations[path], output[0] if type(output) is tuple else output
        )
