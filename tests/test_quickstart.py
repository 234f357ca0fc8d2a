from pathlib import Path

from toolchain import python


def test_quickstart_says_that_it_runs_on_the_cpu():
    output = python(Path(__file__).parent.parent / "examples" / "quickstart.py").stdout
    assert output.startswith("No GPU found: running on the CPU")
    assert output.endswith("All results match.\n")
