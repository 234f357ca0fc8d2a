"""Imports point one way, and torch's private API is used in one package."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"python/pmpp": (), "triton_ops": ("triton_ops",), "csrc": ("csrc",)}

BELOW_OPS = {"core", "torch_private", "csrc"}
#: What each package may import beside itself. The tools, which are not listed, may import all.
ALLOWED = {
    "csrc": set(),
    "torch_private": set(),
    "native": {"csrc", "files"},
    "core": {"torch_private", "native"},
    "problems": {"core"},
    "triton_ops": {"core", "problems"},
    "gemm": {"core", "csrc", "problems"},
    "ops": {*BELOW_OPS, "problems", "gemm", "triton_ops"},
    "registration": {"core", "torch_private"},
    "tuning": {"core", "native", "files", "bench.timing"},
    "catalog": {"core", "ops", "registration", "tuning"},
    "nn": {"torch_private"},
    "integrations": {
        *("torch_private", "nn", "ops", "invariance"),
        *("graphs.recording", "registration.after_import"),
    },
    "compiler": {"core", "torch_private", "problems", "ops", "invariance"},
    "graphs": {"torch_private", "invariance.state"},
    "invariance": {*BELOW_OPS, "native", "problems", "ops", "registration.after_import"},
}
#: Those of named tuples, which are public, and those of Triton, transformers and its `kernels`.
NOT_TORCHS = re.compile(
    r"_(replace|asdict|fields|make"
    r"|init_handles"
    r"|attn_implementation|original_attn_impl|supports_(sdpa|flash_attn|attention_backend)"
    r"|experts_implementation.*|.*apply_gate|can_use_grouped_mm|CACHED_LAYER|get_layer_memoize)"
)


def modules():
    for folder, prefix in FOLDERS.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = (*prefix, *path.relative_to(ROOT / folder).with_suffix("").parts)
            yield ".".join(parts).removesuffix(".__init__"), ast.parse(path.read_bytes())


TREES = dict(modules())


def imported(node):
    """The dotted names that run-time imports ask for, those inside functions too."""
    if isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield from (f"{node.module}.{each.name}" for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def ours(tree):
    names = {name.removeprefix("pmpp.") for name in imported(tree) if name.startswith("pmpp.")}
    return {name if name in TREES else name.rpartition(".")[0] for name in names} - {""}


GRAPH = {name: ours(tree) for name, tree in TREES.items()}


@pytest.mark.parametrize("package", ALLOWED)
def test_a_package_imports_only_what_is_below_it(package):
    allowed = tuple(f"{name}." for name in (package, *ALLOWED[package]))
    members = [name for name in GRAPH if name.partition(".")[0] == package]
    edges = [(name, other) for name in members for other in GRAPH[name]]
    assert members and [edge for edge in edges if not f"{edge[1]}.".startswith(allowed)] == []


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(GRAPH).prepare()


def test_only_its_own_package_and_the_benchmark_know_transformers():
    def knows(tree):
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        names = [*imported(tree), *(each for each in texts if isinstance(each, str))]
        return any(re.match(r"transformers\b", name) for name in names)

    found = [name for name, tree in TREES.items() if knows(tree)]
    assert "integrations.transformers.experts" in found
    assert [x for x in found if not x.startswith(("integrations.transformers", "bench."))] == []


def private_names(tree):
    """Names with an underscore that belong to something else than the module or its classes."""
    is_private = re.compile(r"_(?!_|.*__$)").match
    for name in imported(tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield name
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in attributes:
        # An op's name is in torch's list of ops, however it is spelled.
        is_op = re.search(r"\bops\.\w+$|^(_?aten|pmpp)$", ast.unparse(node.value))
        is_exempt = is_op or node.attr in own or NOT_TORCHS.fullmatch(node.attr)
        if is_private(node.attr) and not is_exempt:
            yield ast.unparse(node)


def test_only_one_package_uses_private_names():
    found = {name: sorted(set(private_names(tree))) for name, tree in TREES.items()}
    assert found["torch_private.dispatch"]
    outside = {name: each for name, each in found.items() if not name.startswith("torch_private")}
    assert {name: each for name, each in outside.items() if each} == {}


@pytest.mark.parametrize("name", [name for name in TREES if name.startswith("torch_private.")])
def test_this_torch_has_each_private_name(name):
    """Those inside functions too, which would otherwise fail only when they are called."""
    importlib.import_module("torch._inductor.compile_fx")  # pmpp imports its hooks only after this.
    module = importlib.import_module(f"pmpp.{name}")
    assert module.__doc__, "it has to say why no public name will do"
    for used in private_names(TREES[name]):
        if re.fullmatch(r"[\w.]+", used) and used.partition(".")[0] in vars(module):
            try:
                eval(used, vars(module))
            except AttributeError:  # A module, or a name in one, that is imported when needed.
                holder, _, last = used.rpartition(".")
                assert hasattr(__import__(holder, fromlist=[last]), last)
