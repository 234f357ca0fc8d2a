"""`pmpp.sample`. Its random cases, in `tests/trust`, compare each draw with fp64."""

import math
from functools import partial

import pytest
import torch
from support.triton_compile import Case, compile_launches
from torch.nn.functional import pad

import pmpp
from pmpp.ops.sample.formula import philox

# Triton's interpreter uses NumPy, which warns of the infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INF = math.inf


@pytest.fixture
def sample(target):
    if target.backend == "cuda":
        pytest.skip("the op has no such kernel")
    return partial(pmpp.sample, backend=target.backend)


def inputs(rows, vocabulary, device, dtype=torch.float32):
    seeds, steps = torch.randint(-(2**62), 2**62, (2, rows), device=device)
    return torch.randn(rows, vocabulary, device=device).to(dtype), seeds, steps


def many_draws(sample, logits, count, varied="seeds", **options):
    vectors = dict.fromkeys(("seeds", "steps"), torch.zeros(count, dtype=torch.int64))
    vectors[varied] = torch.arange(count)
    vectors = {name: each.to(logits.device) for name, each in vectors.items()}
    return sample(logits.expand(count, -1), **vectors, **options)


def assert_drawn_from(tokens, probabilities):
    """Pearson's statistic must be within five standard deviations of its mean."""
    counts = tokens.bincount(minlength=len(probabilities)).cpu()
    expected = len(tokens) * probabilities.cpu()
    assert not counts[expected == 0].any()
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    assert terms.sum() < len(terms) + 5 * math.sqrt(2 * len(terms))


def test_the_generator_is_philox():
    """The published answer for a counter and a key of zeros."""
    assert philox(*torch.zeros(3, dtype=torch.int64)) == 0x6627E8D5


@pytest.mark.parametrize(("varied", "temperature"), [("seeds", 1.0), ("steps", 0.6)])
def test_tokens_follow_the_softmax(sample, target, varied, temperature):
    logits = torch.randn(8, device=target.device).half()
    tokens = many_draws(sample, logits, 1024 if target.interpreted else 100_000, varied,
                        temperature=temperature)  # fmt: skip
    assert_drawn_from(tokens, (logits.double() / temperature).softmax(0))


@pytest.mark.parametrize("device", DEVICES)
def test_so_they_do_across_blocks_and_minus_infinity_is_never_drawn(device):
    logits = torch.full((3100,), -INF, device=device)
    logits[[0, 1023, *range(2048, 2060), 3072, 3099]] = torch.randn(16, device=device)
    tokens = many_draws(pmpp.sample, logits, 3000 if device == "cpu" else 300_000, temperature=1.3)
    assert_drawn_from(tokens, (logits.double() / 1.3).softmax(0))


@pytest.mark.parametrize(
    ("logits", "temperature"),
    [
        ([1e30, 0, 1e30], 1.0),
        ([-3e38, -INF, -3e38], 0.1),
        ([INF, 5, INF], 1.0),
        ([2, 1.999, 2], 0.0),
        ([2, 1.999, 2], -0.0),
        ([2, 1.999, 2], 1e-42),
        ([2, -INF, -7], 3e38),
    ],
)
def test_extreme_values_keep_the_limit_of_the_softmax(sample, target, logits, temperature):
    row = torch.tensor(logits, device=target.device)
    tokens = many_draws(sample, row, 256, temperature=temperature)
    assert_drawn_from(tokens, torch.tensor([0.5, 0, 0.5]))


@pytest.mark.parametrize("vocabulary", [5, 2100])
def test_a_row_with_no_distribution_gives_minus_one(sample, target, vocabulary):
    logits, seeds, steps = inputs(4, vocabulary, target.device)
    logits[0], logits[1, -1], logits[2], logits[3, :-1] = -INF, math.nan, math.nan, -INF
    logits[1, 0] = 100
    assert sample(logits, seeds, steps).tolist() == [-1, -1, -1, vocabulary - 1]


@pytest.mark.parametrize("vocabulary", [1, 37, 2500])
def test_a_token_depends_only_on_its_logits_seed_and_step(sample, target, vocabulary):
    rows = 3 if target.interpreted else 50
    logits, seeds, steps = inputs(rows, vocabulary, target.device, torch.bfloat16)
    state, tokens = torch.get_rng_state(), sample(logits, seeds, steps).tolist()
    assert torch.equal(torch.get_rng_state(), state)
    assert sample(logits[-1:], seeds[-1:], steps[-1:]).tolist() == tokens[-1:]
    assert sample(logits.flip(0), seeds.flip(0), steps.flip(0)).tolist() == tokens[::-1]
    for same in logits.float().T.contiguous().T, pad(logits, (0, 1100), value=-INF):
        assert sample(same, seeds, steps).tolist() == tokens


def test_every_bit_of_the_seed_and_the_step_counts(sample, target):
    bits = 1 << torch.arange(64, device=target.device)
    logits, zeros = torch.zeros(64, 16, device=target.device), torch.zeros_like(bits)
    for pair in (bits, zeros), (zeros, bits):
        for half in sample(logits, *pair).chunk(2):
            assert len(half.unique()) > 8


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [50_257, 151_936, 1 << 24])
def test_the_gpu_draws_the_cpus_tokens(vocabulary):
    """Only a near tie could differ, since their `exp` and `log` round otherwise."""
    tensors = inputs(2 if vocabulary > 1e6 else 64, vocabulary, "cuda", torch.bfloat16)
    assert pmpp.sample(*tensors).tolist() == pmpp.sample(*(x.cpu() for x in tensors)).tolist()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(3)}, ValueError, r"logits has shape \(3,\); it must be \(rows, "),
        ({"logits": torch.zeros(3, 0)}, ValueError, r"logits has shape \(3, 0\)"),
        ({"logits": torch.zeros(1).expand(3, 2**24 + 1)}, ValueError, "of 1 to 16777216"),
        ({"logits": torch.zeros(3, 4).long()}, TypeError, "logits has dtype torch.int64"),
        ({"seeds": 7}, TypeError, "seeds must be a tensor, not int"),
        ({"seeds": torch.zeros(3).int()}, TypeError, "seeds has dtype torch.int32"),
        ({"steps": torch.tensor(0)}, ValueError, r"steps has shape \(\); it must be \(3,\)"),
        ({"steps": torch.arange(3, device="meta")}, ValueError, "but steps is on meta"),
        ({"temperature": -1.0}, ValueError, "temperature is -1.0"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": 1e39}, ValueError, r"temperature is 1e\+39"),
        ({"out": torch.zeros(3)}, TypeError, "out has dtype torch.float32"),
        ({"backend": "cuda"}, ValueError, "no such back end"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = dict(zip(("logits", "seeds", "steps"), inputs(3, 4, "cpu"), strict=True))
    pmpp.sample(**arguments, temperature=0.5)
    with pytest.raises(error, match=message):
        pmpp.sample(**{**arguments, **changes})


@pytest.mark.parametrize("device", DEVICES)
def test_the_fake_vmap_and_an_empty_batch(device):
    logits, seeds, steps = inputs(4, 9, device)
    torch.library.opcheck(torch.ops.pmpp.sample.default, (logits.requires_grad_(), seeds, steps))
    assert not pmpp.sample(logits, seeds, steps).requires_grad
    assert pmpp.sample(logits[:0], seeds[:0], steps[:0]).shape == (0,)
    found = torch.vmap(partial(pmpp.sample, logits, seeds))(torch.stack([steps, steps + 1]))
    assert found.tolist() == [pmpp.sample(logits, seeds, steps + i).tolist() for i in (0, 1)]


@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", DEVICES)
def test_compiled(device, backend):
    def draw(logits, seeds, steps, temperature):
        return pmpp.sample(logits, seeds, steps + 1, temperature=temperature, backend=backend)

    compiler = "inductor" if (device, backend) == ("cuda", "auto") else "aot_eager"
    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend=compiler)
    for rows, vocabulary, temperature in (3, 1500, 0.5), (5, 4000, 2.0):
        tensors = inputs(rows, vocabulary, device)
        assert torch.equal(compiled(*tensors, temperature), draw(*tensors, temperature))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_steps(no_dead_graphs):
    """A capture would also fail on a sync."""
    logits, seeds, steps = inputs(8, 5000, "cuda")
    first = pmpp.sample(logits, seeds, steps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = pmpp.sample(logits, seeds, steps)
    steps += 1
    graph.replay()
    assert first.tolist() != tokens.tolist() == pmpp.sample(logits, seeds, steps).tolist()


@pytest.mark.slow
def test_the_kernels_compile_for_other_cards():
    sizes = (1, 1, torch.float32), (300, 37, torch.float16), (8, 151_936, torch.bfloat16)
    cases = [Case(inputs(rows, count, "meta", dtype)) for rows, count, dtype in sizes]
    kernels = compile_launches("sample", cases, archs=(80, 90, 120))
    assert {each.name for each in kernels} == {"weigh_blocks_kernel", "sample_kernel"}
