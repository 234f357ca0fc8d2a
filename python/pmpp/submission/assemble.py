"""Writes a submission: one Python file that holds all of pmpp that an op and a back end need."""

import hashlib

from pmpp.csrc.variants import FAMILIES
from pmpp.submission import selection, sources
from pmpp.submission.contract import CONTRACTS

BACKENDS = ("cuda", "triton")

_HEADER = '''\
#!POPCORN leaderboard {leaderboard}
"""pmpp's {op}, {backend} back end, as a KernelBot submission.

`custom_kernel(data)` fills and returns the last item of
{contract}.

Written by `python -m pmpp submission {op} --backend {backend}`. FILES holds pmpp's own sources
by path, and the code at the end imports them as a private package, so pmpp need not be installed.
The kernel is chosen for the card and the sizes at hand, and compiled when it is first needed.
"""

FILES = {{}}
'''

_START = {
    "cuda": """\
from pmpp.{planner} import plan
from pmpp.problems.{op} import describe
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.extension import Extension
from pmpp.submission.serve_cuda import serve

custom_kernel = serve(CONTRACTS["{op}"], describe, plan, Extension(PACKAGE, FILES, EXPECTED))
""",
    "triton": """\
from pmpp.problems.{op} import describe
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.serve_triton import serve
from pmpp.triton_ops.{op}.launch import prepare

custom_kernel = serve(CONTRACTS["{op}"], describe, prepare)
""",
}


def assemble(op: str, backend: str) -> str:
    """The file's text, which depends on nothing but the package's sources."""
    planner = "gemm.select" if op == "matmul" else f"ops.{op}.cuda"
    start = _START[backend].format(op=op, planner=planner)
    roots, kernels = {"start.py": start}, []
    if backend == "cuda":
        # First, as Python.h must be.
        roots["submission/binding.cpp"] = sources.read("submission/binding.cpp")
        for header in (f"csrc/kernels/{FAMILIES[key].header}" for key in selection.families(op)):
            roots[header] = sources.read(header)
        roots |= selection.lists(op)
        kernels = selection.expected(op)
    files = sources.gather(roots)
    del files["start.py"]

    package = f"pmpp_{op}_{backend}_{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    contract = CONTRACTS[op]
    parts = [
        _HEADER.format(op=op, backend=backend, contract=contract, leaderboard=contract.leaderboard),
        *(f'FILES["{path}"] = {_quoted(text)}\n' for path, text in files.items()),
        *([_kernel_table(kernels)] if kernels else []),
        sources.read("submission/importer.py"),
        f'\nPACKAGE = "{package}"\nImporter(PACKAGE, FILES).install()\n',
        start.replace("from pmpp.", f"from {package}."),
    ]
    return "\n".join(parts)


def _kernel_table(kernels: list[str]) -> str:
    lines = "".join(f'    "{name}",\n' for name in kernels)
    return f"# The variants that KernelBot's sizes take on an H100.\nEXPECTED = [\n{lines}]\n"


def _quoted(text: str) -> str:
    """A literal in which the text reads as it does in its own file."""
    return f"r'''{text}'''" if text.endswith("\n") and "'''" not in text else repr(text)
