"""Small models for each family of ops that CUDA treats differently. A maker is like those of `tests.architectures`."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import tracemark
from tests.helpers.parity import Function, dynamic_shapes, input_arrays
from tracemark.precision import Policy, Rule
from tracemark.runtime import Model

EXAMPLE, OTHER = (2, 7), (3, 12)
LEAST = torch.finfo(torch.float32).min

LIMITS = {
    "fp32": 1e-4,
    "fp16": 0.01,
    "bf16": 0.06,
    "int8": 0.04,
    "int4": 0.3,
    "fp8": 0.1,
    "int8-dynamic": 0.08,
    "int8-dynamic-tensor": 0.08,
    "int8-static": 0.15,
    "int4 in fp16": 0.3,
    "int8 in bf16": 0.08,
}
"""The precisions, each with the relative error that it may have."""


def converter(maker):
    module, inputs, dynamic = maker()
    with torch.no_grad():
        shapes = dynamic_shapes(dynamic)
        given = shapes if isinstance(module, nn.Sequential | Block) else (shapes,)
        return module, inputs, tracemark.Converter().add_pytorch_module(module, inputs(*EXAMPLE), dynamic_shapes=given)


def converted(source, precision, samples=(), **options):
    """Converts at one of the precisions in `LIMITS`."""
    weights, _, floats = precision.partition(" in ")
    rules = [Rule(weights, kind="linear")] if floats else []
    policy = Policy(floats or weights, rules=rules, samples=list(samples) if "static" in weights else [])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no op takes")
        return source.convert(precision=policy, **options)


def images(batch, length):
    return (torch.randn(batch, 8, length + 9, 16),)


def rows(batch, length):
    return (torch.randn(batch, length, 64),)


def numbers(dtype):
    return lambda batch, length: (torch.randint(20, (batch, length)).to(dtype),)


def layers(make, inputs=images, dynamic=(0, 2)):
    return lambda: (nn.Sequential(*make()).eval(), inputs, [dynamic])


def function(body, inputs=rows, dynamic=((0, 1),)):
    return lambda: (Function(body), inputs, dynamic)


def heads(x, count):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


class Block(nn.Module):
    """A layer of a transformer: RMS norm, rotary embedding, attention with grouped heads, and a gated product."""

    def __init__(self, key_heads=2, causal=True):
        super().__init__()
        self.norm, self.key_heads, self.causal = nn.RMSNorm(64), key_heads, causal
        self.q, self.gate, self.up, self.out = (nn.Linear(64, 64) for _ in range(4))
        self.k, self.v = (nn.Linear(64, 16 * key_heads) for _ in range(2))

    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * torch.logspace(0, -2, 8).repeat(2)
        normal = self.norm(x)
        q, k = (
            one * angles.cos() + torch.cat([-one[..., 8:], one[..., :8]], -1) * angles.sin()
            for one in (heads(self.q(normal), 4), heads(self.k(normal), self.key_heads))
        )
        v = heads(self.v(normal), self.key_heads)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return F.silu(self.gate(x)) * self.up(x)


class TiedTable(nn.Embedding):
    def forward(self, ids):
        return F.linear(super().forward(ids).tanh(), self.weight)


class Outputs(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def masked(fill):
    """Inputs of attention, whose first query sees no key."""

    def inputs(batch, length):
        shown = torch.rand(batch, 1, length, length + 2) < 0.7
        shown[:, :, 0], shown[:, :, 1:, 0] = False, True
        mask = shown if fill is None else torch.where(shown, torch.randn(shown.shape), fill)
        return torch.randn(batch, length, 32), torch.randn(batch, length + 2, 16), mask

    return inputs


def attend(q, kv, mask=None, **options):
    return F.scaled_dot_product_attention(heads(q, 4), heads(kv, 2), heads(kv + 1, 2), mask, enable_gqa=True, **options)


def attention(body, fill):
    return function(body, masked(fill), [(0, 1), (0, 1), (0, 2, 3)])


def convolutional():
    yield from (nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    yield from (nn.Conv2d(16, 16, 3, padding=1), nn.InstanceNorm2d(16, affine=True), nn.ELU(), nn.MaxPool2d(2))
    yield from (nn.ConvTranspose2d(16, 16, 2, 2), nn.GroupNorm(4, 16), nn.LeakyReLU(), nn.Upsample(scale_factor=2))
    yield from (nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish(), nn.PReLU(), nn.ReflectionPad2d(1), nn.Conv2d(16, 4, 1))


def fixed_images(batch, length):
    return (torch.randn(batch, 2, 8, 9),)


LAYERS = {
    "convolutional": layers(convolutional),
    "decoder_block": lambda: (Block().eval(), rows, [(0, 1)]),
    "encoder_block": lambda: (Block(4, causal=False).eval(), rows, [(0, 1)]),
    "perceptron": layers(lambda: [nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32)], rows, (0, 1)),
    "tied_table": layers(lambda: [TiedTable(40, 64)], numbers(torch.int64), (0, 1)),
    "recurrent": layers(lambda: [Outputs(64, 16, batch_first=True)], rows, (0, 1)),
}
WITHOUT_LINEAR = ("convolutional", "recurrent")
LAYERS_AT_EACH_PRECISION = [
    (name, precision)
    for name in LAYERS
    for precision in LIMITS
    if " in " not in precision or name not in WITHOUT_LINEAR
]

FUNCTIONS = {
    "bool_mask": attention(attend, None),
    "infinite_mask": attention(attend, -math.inf),
    "finite_mask": attention(attend, LEAST),
    "causal_with_more_keys": attention(lambda q, kv, mask: attend(q, kv, is_causal=True), None),
    "odd_heads": function(lambda x: F.scaled_dot_product_attention(*[heads(x, 16)] * 3)),
    "uneven_average": function(lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True), fixed_images, [(0,)]),
    "uneven_padded_average": function(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), fixed_images, [(0,)]),
    "resize": function(lambda x: F.interpolate(x, (5, 7), mode="bilinear", antialias=True), images, [(0, 2)]),
    "grid_sample": function(lambda x: F.grid_sample(x, x[:, :, :, :2].tanh(), align_corners=True), images, [(0, 2)]),
    "trigonometry": function(lambda x: x.atan() + x.tanh().asin() + x.tanh().tan() + x.cosh() + x.asinh()),
    "reductions": function(lambda x: x.sum(1) + x.amax(1) + x.mean(1) + x.cumsum(1)[:, -1] + x.logsumexp(1)),
    "sorting": function(lambda x: x.topk(3).values + x.gather(2, x.argmax(2, keepdim=True))),
    **{
        f"integers_{str(dtype).removeprefix('torch.')}": function(
            lambda x: (
                F.pad(torch.where(x > 4, x.relu() % 7, x.clamp(2, 3)), (1, 2), value=5)
                + (x.argmax(1, keepdim=True) + x.argmin(1, keepdim=True) + (x == 3).sum(1, keepdim=True))
            ),
            numbers(dtype),
        )
        for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    },
}


def assert_near(found, wanted, limit):
    found = torch.from_numpy(found.astype("float64"))
    assert found.shape == wanted.shape
    assert (found - wanted).norm() <= limit * wanted.double().norm()


@torch.no_grad()
def assert_matches(maker, precision, providers, folder, sizes):
    """Saves an asset for CUDA, and compares it with eager at each of the sizes."""
    module, inputs, source = converter(maker)
    program = converted(source, precision, [inputs(*OTHER) for _ in range(8)], check=False)
    program.save_asset(folder / "m.tmk", provider="cuda")
    model = Model.open(folder / "m.tmk", providers=providers, threads=1)
    for given in (inputs(*one) for one in sizes):
        (found,) = model.run(*input_arrays(given)).values()
        wanted = module(*given)
        assert_near(found, wanted, LIMITS[precision] if wanted.is_floating_point() else 0)


@torch.no_grad()
def assert_decodes(model, step, limit):
    """Compares a prompt with padding, single tokens, and a stretch that outgrows the cache's first buffer."""
    past, mask = step.past(2, 0), torch.ones(2, 0, dtype=torch.long)
    for length in (5, 1, 3, 60, 1):
        ids, mask = torch.randint(100, (2, length)), F.pad(mask, (0, length), value=1)
        mask[1, :2] = 0
        logits, *past = step(ids, mask, past)
        assert_near(model.run(ids.numpy(), mask.numpy())["output_0"], logits, limit)
