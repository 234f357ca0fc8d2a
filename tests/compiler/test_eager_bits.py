"""In the mode, compiled code has eager's bits."""

import math

import pytest
import torch
from support import assert_same_bits
from support.compiler import ON_GPU, compiled, device  # noqa: F401
from support.invariance import DEVICE  # noqa: F401
from support.tiny_models import CONFIGS, build, padded, sequences
from torch.nn import functional

import pmpp

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
pytestmark = pytest.mark.filterwarnings("error:pmpp")

#: Inductor's own loops compute these. On a CPU, torch's kernels for them round as a GPU's do.
PORTABLE = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul and add": lambda x, y: x * y + x,
    "div": lambda x, y: x / y,
    "scaled": lambda x, y: x * 0.3 * y,
    "square": lambda x, y: x**2 + y,
    "cast and back": lambda x, y: (x.float() * y.float()).bfloat16().float() - 1,
    "two casts": lambda x, y: x.half().bfloat16().float(),
    "a constant": lambda x, y: torch.full_like(x, 0.1) * y,
    "a fill": lambda x, y: x.masked_fill(y < 0, 0.1).float() * 3,
    "clamp": lambda x, y: x.clamp(-0.1, 0.7).float() * 3,
    "pad": lambda x, y: functional.pad(x[2:], (1, 1), value=0.1).float() * 3,
    "an index": lambda x, y: torch.arange(len(x), device=x.device).to(x.dtype).float() + 1,
    "times an integer": lambda x, y: x * torch.arange(len(x), device=x.device),
    "compare": lambda x, y: (x > 0.1) ^ (x * y == x) ^ (x <= 257),
    "relu": lambda x, y: (x * y).relu().abs().neg(),
    "rotate": lambda x, y: x * y + torch.cat([-x[100:], x[:100]]) * y,
}
#: So do they compute these.
FUSED = {
    "add a number": lambda x, y: x + 0.1,
    "alpha": lambda x, y: torch.add(x, y, alpha=0.3) + torch.sub(x, y, alpha=1.7),
    "rsub": lambda x, y: 0.3 - x,
    "a 0-dim tensor": lambda x, y: x * (y.new_ones((), dtype=torch.float32) / 3),
    "divide by numbers": lambda x, y: torch.stack([x / n for n in (3, 0.3, math.sqrt(128), 0.9)]),
    "divide a number": lambda x, y: 3 / x,
    "zeros": lambda x, y: torch.stack([x.relu(), x.clamp(max=0), x.maximum(-x), x.minimum(-x)]),
    "cube": lambda x, y: x**3.0,
    "roots": lambda x, y: torch.stack([x.sqrt(), x.rsqrt(), x**0.5, x**-0.5, x**-1]),
    "tanh": lambda x, y: x.tanh(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "silu": lambda x, y: functional.silu(x),
    "swiglu": lambda x, y: functional.silu(x) * y,
    "gelu_tanh": lambda x, y: functional.gelu(x, approximate="tanh"),
    "GPT-2's gelu": lambda x, y: (
        0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    ),
    "soft cap": lambda x, y: (x / 50.0).tanh() * 50.0,
}
#: These run torch's own kernels.
UNFUSED = {
    "gelu": lambda x, y: functional.gelu(x),
    "angles": lambda x, y: (x * y).cos() + (x * y).sin(),
    "exp": lambda x, y: x.exp().log1p(),
    "softplus": lambda x, y: functional.softplus(x),
    "power": lambda x, y: 10000.0**x + x**1.5,
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "ranges": lambda x, y: (
        torch.linspace(0, 7, 99, device=x.device) * torch.arange(0.1, 9.95, 0.1, device=x.device)
    ),
    "fp64": lambda x, y: (x.double() * y + 0.1).to(x.dtype),
}


def every_value(dtype, where):
    """Each 16-bit value. For fp32, those of both 16-bit types and random bits between them."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype != torch.float32:
        return bits.view(dtype).to(where)
    between = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(dtype)
    halves = [bits.view(each).float() for each in DTYPES[:2]]
    return torch.cat([*halves, between, 4 * torch.randn(2**16)]).to(where)


def differences(cases, found, expected):
    for name, *pair in zip(cases, found, expected, strict=True):
        try:
            assert_same_bits(*pair)
        except AssertionError as error:
            yield f"{name}: {error}"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "kind", ["portable", pytest.param("fused", marks=pytest.mark.gpu), "unfused"]
)
def test_elementwise_ops_on_every_value(device, kind, dtype):  # noqa: F811
    cases = {"portable": PORTABLE, "fused": FUSED, "unfused": UNFUSED}[kind]
    x = every_value(dtype, device)
    y = torch.randn_like(x)

    def run(x, y):
        return [case(x, y) for case in cases.values()]

    with pmpp.batch_invariant():
        found, calls = compiled(run, x, y)
        assert "\n".join(differences(cases, found, run(x, y))) == ""
    assert bool(calls) == (kind == "unfused"), calls


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_norms_and_reductions(device, dynamic):  # noqa: F811
    def run(x, weight, number=0.3):
        wide = x.float()
        rms = weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
        shape = weight.shape
        images = x.view(len(x), 4, 5, -1).contiguous(memory_format=torch.channels_last)
        return {
            "rms by hand": rms,
            "rms": functional.rms_norm(x, shape, weight),
            "layer": functional.layer_norm(x + rms, shape, weight, weight),
            "group": functional.group_norm(images, 2),
            "means": x.mean(0) + x.mean(1)[0],
            "times a number": x * number,
            # On a CPU torch divides, where on a GPU it multiplies by the reciprocal.
            "over numbers": x / len(x) + x / number if ON_GPU else x,
            "var": x.var(-1),
            "loss": functional.cross_entropy(wide, x.argmax(-1), reduction="none"),
        }

    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((7, 1000), (1000,)))
    with pmpp.batch_invariant():
        (found, calls), expected = compiled(run, x, weight, dynamic=dynamic), run(x, weight)
    assert "\n".join(differences(expected, found.values(), expected.values())) == ""
    assert found["group"].stride() == expected["group"].stride()
    assert calls.count("_reduce") == 2, "the means are fused"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_means_of_extreme_values(device, dtype):  # noqa: F811
    limits, inf = torch.finfo(dtype), math.inf
    x = torch.randn(16, 300) * torch.logspace(-45, 37, 16, dtype=torch.float64)[:, None]
    x = x.clamp(limits.min, limits.max).to(dtype)
    special = [[inf], [-inf], [inf, -inf], [math.nan], [math.nan, inf], [limits.max, limits.min]]
    rows = [torch.cat([torch.tensor(each), torch.randn(300 - len(each))]) for each in special]
    rows += [torch.full((300,), each) for each in (inf, -inf, -0.0, -3.0, limits.max)]
    x = torch.cat([x, torch.stack(rows).to(dtype)]).to(device)

    def run(x):
        squares, blocks = x.float().pow(2).mean(1, keepdim=True), x.view(-1, 20, 15).mean((1, 2))
        return x.mean(1), x.T.mean(0, dtype=torch.float32), squares, blocks

    with pmpp.batch_invariant():
        (found, calls), expected = compiled(run, x), run(x)
    assert "\n".join(differences(("rows", "columns", "squares", "blocks"), found, expected)) == ""
    assert calls == []


@pytest.mark.slow
def test_what_cannot_have_eagers_bits_warns(device):  # noqa: F811
    x = torch.randn(4, 8, device=device)
    with pmpp.batch_invariant(), pytest.warns(RuntimeWarning, match="random numbers"):
        torch.compile(lambda x: x + torch.rand_like(x))(x)


@pytest.mark.slow
def test_backward_may_be_compiled_outside_the_mode(device):  # noqa: F811
    def run(x):
        return (functional.gelu(functional.silu(x) * x).bfloat16().float() * x).sum(-1)

    x = torch.randn(4, 64, device=device, requires_grad=True)
    with pmpp.batch_invariant():
        total = torch.compile(run)(x).sum()
    found, expected = (torch.autograd.grad(each, x) for each in (total, run(x).sum()))
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)


def _inputs(name, dtype, count=3, longest=40):
    if name == "vit":
        return {"pixel_values": torch.randn(count, 3, 96, 96, device="cuda", dtype=dtype)}
    batch, _ = padded(sequences(count, longest, "cuda"), "left")
    return batch if name == "bert" else {**batch, "use_cache": False}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *((name, setting) for name in CONFIGS for setting in ("dynamic", "gradients")),
        *((name, "reduce-overhead") for name in ("llama", "gpt2")),
        ("qwen3_moe", "static"),
    ],
)
def test_models(name, setting, no_dead_graphs):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    dtype = torch.float16 if setting == "dynamic" else torch.bfloat16
    model = build(name, dtype, "cuda", **layers)
    mode = setting if setting == "reduce-overhead" else None
    function = torch.compile(model, fullgraph=True, dynamic=setting == "dynamic", mode=mode)
    with pmpp.batch_invariant(), torch.set_grad_enabled(setting == "gradients"):
        for longest in (40, 77) if setting == "dynamic" else (40,) * 3:
            batch = _inputs(name, dtype, longest=longest)
            found, expected = function(**batch)[0], model(**batch)[0]
            assert_same_bits(found, expected)
        if setting == "gradients":
            weights = [each for each in model.parameters() if each.dim() > 1]
            seed = torch.randn_like(found)
            gradients = (
                torch.autograd.grad(each, weights, seed, materialize_grads=True)
                for each in (found, expected)
            )
            for ours, eagers in zip(*gradients, strict=True):
                assert (ours - eagers).float().norm() <= 0.05 * eagers.float().norm()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2"])
def test_generate_with_a_static_cache(name, no_dead_graphs):
    """It compiles its decode steps, and runs the prompt eagerly."""
    model = build(name, torch.bfloat16, "cuda")
    batch, _ = padded(sequences(3, 40, "cuda"), "left")
    del batch["position_ids"]
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    with pmpp.batch_invariant():
        expected = model.generate(**batch, **options).logits
        found = model.generate(**batch, **options, cache_implementation="static").logits
    assert hasattr(model, "_compiled_call")
    assert_same_bits(torch.stack(found), torch.stack(expected))
