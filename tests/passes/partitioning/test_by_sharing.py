import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.parity import arrays, assert_same
from tests.helpers.parts import assert_parts_match, inputs_by_part, kinds_by_part, loaded, parsed, split
from tracemark import ConversionError, Converter, InputError, TracemarkWarning, UsageError, export
from tracemark.debugging import parse_debug_infos
from tracemark.ir.constants import Recipe, Stored
from tracemark.partitioning import ByCut, BySharing, BySize


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, ids, mask):
        return self.layers(self.table(ids) * mask[..., None])


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.score = encoder, nn.Linear(8, 3)

    def forward(self, ids, mask):
        return self.score(self.encoder(ids, mask).sum(1)) + torch.ones(ids.shape[0], 1)


class Tagger(nn.Module):
    """Has other names for everything, and takes its inputs in the other order."""

    def __init__(self, encoder):
        super().__init__()
        self.trunk, self.score = encoder, nn.Linear(8, 5)

    def forward(self, keep, tokens):
        return self.score(self.trunk(tokens, keep).tanh())


def tokens(batch=2, length=4):
    return torch.randint(20, (batch, length)), torch.randint(2, (batch, length))


def exported(model, *sizes):
    return export(model, tokens(), dynamic_shapes=[dict(enumerate(sizes or (Dim("batch"), Dim("length"))))] * 2)


def converted(**programs):
    converter = Converter()
    for name, program in programs.items():
        converter.add_exported_program(program, entrypoint_name=name)
    return converter.convert()


@pytest.fixture(scope="module")
def classifier():
    model = Classifier(Encoder())
    return model, exported(model)


@pytest.fixture(scope="module")
def two_heads(classifier):
    model, program = classifier
    tagger = Tagger(copy.deepcopy(model.encoder))
    return model, tagger, converted(classify=program, tag=exported(tagger, Dim("rows", max=4), Dim("columns")))


def routes(program):
    return dict(program.partition_report().entry_points)


@pytest.mark.parametrize(
    ("strategy", "name"), [(BySharing(), "shared"), (BySharing({"classify": "encoder", "tag": "trunk"}), "encoder")]
)
def test_two_heads_share_an_encoder_whatever_the_names(two_heads, strategy, name):
    classifier, tagger, whole = two_heads
    program = whole.partition(strategy)
    assert routes(program) == {"classify": (name, "classify_head"), "tag": (name, "tag_head")}
    assert inputs_by_part(program)["classify_head"] == [f"{name}_output: float32[batch, length, 8]"]
    assert inputs_by_part(program)["tag_head"] == [f"{name}_output: float32[rows, columns, 8]"]
    assert_parts_match(program, classifier, tokens(7, 3), "classify")
    assert_parts_match(program, tagger, tokens(3, 9)[::-1], "tag")


def test_each_entry_point_keeps_its_own_limits_and_origins(two_heads):
    program, given = two_heads[2].partition(BySharing()), tokens(7, 3)
    model = loaded(program)
    with pytest.raises(InputError, match="rows at most 4"):
        model["tag"].run(*given[::-1])
    gathers = [op for op in parse_debug_infos(model.debug_infos)[0].operations if op.kind == "Gather"]
    (lookup,) = [op for op in gathers if not op.metadata("requirement")]
    assert [origin.module_path for origin in lookup.origins] == ["encoder.table", "trunk.table"]


@pytest.mark.parametrize(
    "strategies",
    [
        (BySharing(), BySize(700)),
        (BySize(700), BySharing()),
        (BySharing(), ByCut("encoder.table")),
        (ByCut(["encoder.table", "trunk.table"]), BySharing({"classify": "encoder", "tag": "trunk"}), BySharing()),
    ],
)
def test_sharing_composes_with_other_strategies(two_heads, strategies):
    classifier, tagger, whole = two_heads
    program, (ids, mask) = whole.partition(*strategies), tokens(3, 5)
    first, second = routes(program).values()
    shared = [kinds_by_part(program)[name] for name in first if name in second]
    assert len(shared) > 1
    assert sum(kinds.count("layer_norm") for kinds in shared) == 2
    outputs = loaded(program).together("classify", "tag").run(ids, mask, mask, ids)
    assert_same([one["output"] for one in outputs.values()], arrays([classifier(ids, mask), tagger(mask, ids)]))


def variant(classifier, change):
    model, program = classifier
    other = Classifier(copy.deepcopy(model.encoder))
    with torch.no_grad():
        change(other.encoder)
    return converted(first=program, second=exported(other))


def test_weights_that_differ_are_named_and_the_layers_before_them_can_be_shared(classifier):
    def tune(encoder):
        encoder.layers[3].weight[7, 7] += 1e-6
        encoder.layers[3].bias += 1

    whole = variant(classifier, tune)
    with pytest.raises(ConversionError, match=r"'encoder.layers.3.weight' of the module 'encoder.layers.3' differs"):
        whole.partition(BySharing("encoder"))
    assert kinds_by_part(whole.partition(BySharing()))["shared"][-1] == "layer_norm"
    assert kinds_by_part(whole.partition(BySharing("encoder.layers.0")))["encoder_layers_0"][-1] == "linear"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: one.layers[4].weight.mul_(2), "'encoder.layers.4.weight' of the module 'encoder.layers.4'"),
        (
            lambda one: one.layers.__setitem__(1, nn.Tanh()),
            r"structure.*\n  'first' has relu.* at \S+test_by_sharing.py:\d+.*\n  'second' has tanh.* at \S+:\d+",
        ),
        (lambda one: setattr(one.layers[2], "eps", 0.5), "structure.*\n.*layer_norm.*1e-05.*\n.*layer_norm.*0.5"),
        (lambda one: one.layers.__setitem__(3, nn.Linear(8, 8, bias=False)), "structure.*\n.*linear.*\n.*linear"),
        (lambda one: one.layers.append(nn.Sigmoid()), "'first' has nothing more\n  'second' has sigmoid"),
        (lambda one: setattr(one, "table", nn.Embedding(30, 8)), "'encoder.table.weight' .* differs in its type"),
    ],
)
def test_the_first_difference_is_named(classifier, change, message):
    with pytest.raises(ConversionError, match=message):
        variant(classifier, change).partition(BySharing("encoder"))


class Pooled(Encoder):
    """Like BERT in a classifier, where a tagger takes the states before the pooler."""

    def __init__(self, encoder, *further):
        super().__init__()
        self.load_state_dict(encoder.state_dict())
        self.layers.extend(further)
        self.pooler = nn.Linear(8, 8)

    def forward(self, ids, mask):
        return self.pooler(super().forward(ids, mask)[:, 0]).tanh()


def test_a_pooler_that_one_head_lacks_goes_to_the_other_head(classifier):
    model, program = classifier
    pooled = Classifier(Pooled(model.encoder))
    pooled.score = nn.Identity()
    programs = {"plain": program, "pooled": exported(pooled)}
    shared = converted(**programs).partition(BySharing("encoder"))
    assert routes(shared) == {"plain": ("encoder", "plain_head"), "pooled": ("encoder", "pooled_head")}
    assert inputs_by_part(shared)["pooled_head"] == ["encoder_output: float32[batch, length, 8]"]
    assert_parts_match(shared, pooled, tokens(5, 3), "pooled")

    pooled.encoder = Pooled(model.encoder)
    with pytest.raises(ConversionError, match=r"'pooled' and 'other' .* 'encoder.pooler.weight'"):
        converted(**programs, other=exported(pooled)).partition(BySharing("encoder"))
    pooled.encoder = Pooled(model.encoder, nn.Linear(8, 8))
    with pytest.raises(ConversionError, match="'plain' has nothing more\n  'deeper' has linear"):
        converted(plain=program, deeper=exported(pooled)).partition(BySharing("encoder"))


def test_a_batch_norm_that_was_folded_away_is_named():
    first = nn.Sequential(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)), nn.ReLU()).eval()
    second = copy.deepcopy(first)
    second[0][1].running_var += 1
    whole = converted(a=export(first, (torch.ones(1, 2, 3),)), b=export(second, (torch.ones(1, 2, 3),)))
    with pytest.raises(ConversionError, match=r"the module '0\.1' differs in its values"):
        whole.partition(BySharing("0"))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("encoder", "only the entry point 'classify' has the module 'encoder'"),
        ("encodre", "did you mean 'encoder'"),
        ({"classify": "encoder", "tag": "encoder"}, "no op of 'tag' comes from a module 'encoder'"),
        ({"classify": "encoder", "other": "trunk"}, "no entry point named 'other'"),
        (["encoder"], "takes a path"),
    ],
)
def test_bad_modules_are_refused(two_heads, module, message):
    with pytest.raises(UsageError, match=message):
        two_heads[2].partition(BySharing(module))


WEIGHTS = {name: torch.randn(5, 5) for name in "uvw"}


def entry(name, *lines, arguments="x: float32[n, 5]", sizes=("'n', 0, inf",)):
    weights = [f"{label} = constant(value=weight(float32[5, 5], {label!r}))" for label in "uvw"]
    body = "".join(f"    {line}\n" for line in (*weights, *lines, "return {'y': y}"))
    return "".join(f"@size({size})\n" for size in sizes) + f"def {name}({arguments}):\n{body}"


def test_each_group_of_entry_points_shares_as_much_as_it_can():
    text = (
        entry("a", "h = linear(x, u)", "g = linear(h, v)", "y = exp(g)")
        + entry("b", "h = linear(x, u)", "y = linear(h, v)")
        + entry("c", "h = linear(x, u)", "y = linear(h, w)")
        + entry("d", "h = neg(x)", "y = linear(h, w)")
    )
    assert routes(split(text, BySharing(), weights=WEIGHTS)) == {
        "a": ("shared_1", "shared_2", "a_head"),
        "b": ("shared_1", "shared_2"),
        "c": ("shared_1", "c_head"),
        "d": ("d",),
    }


def test_a_shared_part_gives_all_that_any_head_needs():
    start = "h = linear(x, u)", "g = reduce_sum(h, axes=[0])"
    text = entry("a", *start, "y = mul(h, g)") + entry("b", *start, "y = expand(g, shape=[n, 5])")
    program = split(text, BySharing(), weights=WEIGHTS)
    assert [one.partition(": ")[2] for one in inputs_by_part(program)["b_head"]] == ["float32[1, 5]", "int64[]"]
    assert len(program.partition_report().parts["shared"].outputs) == 3


def test_a_shared_part_takes_the_sizes_of_every_entry_point():
    narrow = '@condition("n != 7", "it is odd")\n' + entry("a", "y = linear(x, u)", sizes=["'n', 2, 4"])
    wide = entry("b", "y = linear(x, u)", arguments="x: float32[m, 5]", sizes=["'m', 3, 9"])
    shared = split(narrow + wide, BySharing(), weights=WEIGHTS)._module.entry_points["shared"].signature()
    assert (str(shared.sizes[0]), shared.conditions) == ("from 2 to 9", ())


def test_random_numbers_are_never_shared():
    lines = "h = linear(x, u)", "r = random_uniform(shape=[n, 5], dtype=float32)", "g = add(h, r)", "y = linear(g, v)"
    kinds = kinds_by_part(parsed(entry("a", *lines) + entry("b", *lines), WEIGHTS).partition(BySharing()))
    assert (kinds["shared"], kinds["a_head"], kinds["b_head"]) == (
        ["linear"],
        *[["random_uniform", "add", "linear"]] * 2,
    )


def test_regions_and_sizes_that_depend_on_data_are_shared():
    def lines(size):
        return (
            "def taken():\n        t = linear(x, u)\n        return [t]",
            "def otherwise():\n        return [x]",
            "h = cond(flag, regions=[taken, otherwise], types=[float32[n, 5]], binds=[])",
            "positive = less(0, h)",
            f"found = nonzero(positive, binds=[{size}])",
        )

    given = "x: float32[n, 5], flag: bool[()]"
    text = entry("a", *lines("k"), "y = neg(found)", arguments=given, sizes=("'n', 0, inf", "'k', 0, inf"))
    text += entry("b", *lines("m"), "y = abs(found)", arguments=given, sizes=("'n', 0, inf", "'m', 0, inf"))
    assert kinds_by_part(split(text, BySharing(), weights=WEIGHTS))["shared"] == ["cond", "less", "nonzero"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["h = add(x, z)"], ["h = add(x, x)"]),
        (["h = mul(x, 0.0)"], ["h = mul(x, -0.0)"]),
        (["h = slice(x, axis=0, start=0, stop=n - 1, step=1)"], ["h = slice(x, axis=0, start=0, stop=n - 2, step=1)"]),
        (["h = expand(x, shape=[n, n, 5])"], ["h = expand(x, shape=[min(n, 8), n, 5])"]),
    ],
)
def test_what_only_looks_alike_is_not_shared(first, second):
    given = "x: float32[n, 5], z: float32[n, 5]"
    text = entry("a", *first, "y = linear(h, u)", arguments=given, sizes=["'n', 2, 8"])
    text += entry("b", *second, "y = linear(h, u)", arguments=given, sizes=["'n', 2, inf"])
    with pytest.warns(TracemarkWarning, match="nothing to share"):
        assert routes(split(text, BySharing(), weights=WEIGHTS)) == {"a": ("a",), "b": ("b",)}


def test_a_size_that_occurs_only_inside_an_expression_is_paired():
    def half(name, size):
        lines = f"h = expand(x, shape=[{size} // 2, 1, 5])", "y = linear(h, u)"
        return entry(name, *lines, arguments=f"x: float32[1, 5], z: bool[{size}]", sizes=[f"'{size}', 0, inf"])

    assert routes(split(half("a", "n") + half("b", "m"), BySharing(), weights=WEIGHTS))["b"] == ("shared",)


def test_quantised_weights_are_shared_and_never_sent():
    def layers(name, last):
        lines = (
            "codes = constant(value=weight(int8[5, 5], 'codes'))",
            "scale = constant(value=tensor(float32[()], [0.5]))",
        )
        lines += "wide = dequantize(codes, scale, axis=0, bits=8)", "h = linear(x, wide)", f"g = {last}(h)"
        return entry(name, *lines, "y = linear(g, wide)")

    weights = WEIGHTS | {"codes": torch.randint(9, (5, 5), dtype=torch.int8)}
    kinds = kinds_by_part(split(layers("a", "relu") + layers("b", "neg"), BySharing(), weights=weights))
    assert (kinds["shared"], kinds["b_head"]) == (["dequantize", "linear"], ["dequantize", "neg", "linear"])


@pytest.mark.filterwarnings("ignore:.*computed in fp32 here")
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_an_encoder_that_is_an_entry_point_itself_can_be_shared(classifier, precision):
    model, program = classifier
    converter = Converter().add_exported_program(exported(copy.deepcopy(model.encoder)), entrypoint_name="embed")
    whole = converter.add_exported_program(program, entrypoint_name="classify").convert(precision=precision)
    shared, given = whole.partition(BySharing({"embed": "", "classify": "encoder"})), tokens(3, 6)
    assert routes(shared)["classify"] == ("shared", "classify_head")
    assert kinds_by_part(shared).get("embed_head", []) in ([], ["cast"])
    assert_same(*(list(loaded(one)["classify"].run(*given).values()) for one in (shared, whole)))


def test_an_entry_point_with_the_shared_parts_name_and_an_unused_input_is_shared():
    text = entry("shared", "y = linear(x, u)", arguments="x: float32[n, 5], unused: bool[3]")
    text += entry("b", "h = linear(x, u)", "y = exp(h)")
    assert routes(split(text, BySharing(), weights=WEIGHTS)) == {"shared": ("shared",), "b": ("shared", "b_head")}


def test_recipes_are_compared_by_what_they_give():
    plain = Stored(WEIGHTS["u"], "u")
    negated = Recipe(plain.type, "neg", torch.neg, (Stored(-WEIGHTS["u"]),))
    text = entry("a", "h = linear(x, u)", "y = exp(h)") + entry("b", "h = linear(x, v)", "y = neg(h)")
    assert "shared" in kinds_by_part(split(text, BySharing(), weights=WEIGHTS | {"u": plain, "v": negated}))


def test_one_entry_point_has_nothing_to_share_with():
    with pytest.raises(UsageError, match="at least two entry points"):
        parsed(entry("a", "y = linear(x, u)"), WEIGHTS).partition(BySharing())
