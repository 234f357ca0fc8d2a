"""The file of tuned configs: its format, damage to it, and writers that race."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

from pmpp.catalog import OPS
from pmpp.cli.tune import TUNED
from pmpp.core.card import H100
from pmpp.triton_ops.vadd.configs import Config
from pmpp.tuning import table as tables
from pmpp.tuning.samples import samples_of
from pmpp.tuning.space import admitted, space_of
from pmpp.tuning.table import Damaged, Table, Unusable

VERSION_1 = Path(__file__).parents[1] / "data" / "tuning-format-1.json"
VADD = OPS["vadd"]
BUCKET = "dense 16-bit <=16MiB"
CONFIG = Config(8192, 4)


@pytest.fixture
def table(tmp_path):
    table = Table(tmp_path / "a folder", "NVIDIA H100 sm_90 132 SMs", "3.6.0")
    table.folder.mkdir()
    return table


def test_a_version_1_table_still_serves_its_calls(table):
    shutil.copy(VERSION_1, table.folder / "nvidia-h100-sm_90-132-sms-triton-3.6.0.json")
    served = {}
    for op in TUNED.values():
        for sample in samples_of(op):
            problem = sample.call.describe(sample.out)
            if config := table.read(op).get(space_of(op).bucket(problem, H100)):
                (served[sample.name],) = admitted(op, problem, H100, [config])
    assert served["vadd float16 1024x1024"] == Config(8192, 8, prefetch=True, loads="evict_first")
    assert served["grayscale uint8 768x768x3"].stores == ".cs"
    assert served["matmul float16 2048x2048x2048"].block_m == 256
    assert table.read(VADD)["dense 16-bit <=1MiB"] is None


def test_a_version_1_table_is_written_back_as_it_was(table):
    shutil.copy(VERSION_1, table.path)
    for op in TUNED.values():
        table.add(op, *table.read(op).popitem())
    assert json.loads(table.path.read_bytes()) == json.loads(VERSION_1.read_bytes())


def test_entries_are_added_and_replaced(table):
    table.add(VADD, "one", CONFIG)
    table.add(VADD, "two", CONFIG)
    table.add(VADD, "one", None)
    assert table.read(VADD) == {"one": None, "two": CONFIG}
    assert (
        replace(table, card="NVIDIA L4").read(VADD)
        == replace(table, triton="3.7.0").read(VADD)
        == {}
    )


def test_each_card_and_version_of_triton_has_its_own_file(monkeypatch):
    def file_for(name, card, version):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(tables, "card_of", lambda device: card)
        monkeypatch.setattr(triton, "__version__", version)
        return Table.of(torch.device("cuda", 0)).path.name

    assert [
        file_for("NVIDIA H100", H100, "3.6.0"),
        file_for("NVIDIA H200", H100, "3.6.0"),
        file_for("NVIDIA H100", replace(H100, num_sms=16), "3.6.0"),
        file_for("NVIDIA H100", H100, "3.7.0"),
    ] == [
        "nvidia-h100-sm_90-132-sms-triton-3.6.0.json",
        "nvidia-h200-sm_90-132-sms-triton-3.6.0.json",
        "nvidia-h100-sm_90-16-sms-triton-3.6.0.json",
        "nvidia-h100-sm_90-132-sms-triton-3.7.0.json",
    ]


def edited(**changes):
    return json.dumps(json.loads(VERSION_1.read_text()) | changes)


def with_fields(**changes):
    fields = json.loads(VERSION_1.read_text())["ops"]["vadd"][BUCKET]
    return edited(ops={"vadd": {BUCKET: fields | changes}})


DAMAGE = {
    "empty": ("", "not JSON"),
    "cut short": (VERSION_1.read_text()[:200], "not JSON"),
    "binary": ("\xff\xfe\xfd", "not JSON"),
    "deep": ("[" * 200_000, "not JSON"),
    "a list": ("[1]", r"it is \[1\], not an object"),
    "no format": ("{}", "format is None"),
    "format as text": (edited(format="1"), "format is '1'"),
    "another card's": (edited(card="NVIDIA L4"), "card is 'NVIDIA L4'"),
    "another Triton's": (edited(triton="3.0.0"), "triton is '3.0.0'"),
    "stray key": (edited(note=1), "unknown field 'note'"),
    "ops a list": (edited(ops=[]), "not an object"),
    "entry a number": (edited(ops={"vadd": {BUCKET: 7}}), "is 7, not an object"),
    "missing field": (edited(ops={"vadd": {BUCKET: {}}}), "lacks the field 'block_bytes'"),
    "unknown field": (with_fields(speed=11), "unknown field 'speed'"),
    "absurd value": (with_fields(block_bytes=2**40), "block_bytes 1099511627776"),
    "float": (with_fields(warps=4.0), r"warps 4\.0"),
    "number for a flag": (with_fields(vectors=1), "vectors 1"),
    "unknown hint": (with_fields(loads=".xx"), r"loads '\.xx'"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_and_the_next_save_replaces_it(table, name):
    text, message = DAMAGE[name]
    table.path.write_bytes(text.encode("latin-1"))
    with pytest.raises(Damaged, match=message):
        table.read(VADD)
    table.add(VADD, BUCKET, CONFIG)
    assert table.read(VADD) == {BUCKET: CONFIG}


def test_the_entries_of_an_unknown_op_are_kept(table):
    theirs = {"small": {"lanes": 3}, "large": None}
    table.path.write_text(edited(ops={"conv": theirs}))
    assert table.read(VADD) == {}
    table.add(VADD, BUCKET, CONFIG)
    assert json.loads(table.path.read_text())["ops"]["conv"] == theirs
    assert table.read(VADD) == {BUCKET: CONFIG}


def test_a_newer_format_is_never_overwritten(table):
    table.path.write_text('{"format": 2, "anything": []}')
    for use in table.sections, lambda: table.add(VADD, BUCKET, CONFIG):
        with pytest.raises(Unusable, match="format is 2, from a newer pmpp"):
            use()
    assert table.path.read_text() == '{"format": 2, "anything": []}'


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_left_alone(table, make):
    make(table.path)
    with pytest.raises(Unusable, match="not a regular file"):
        table.add(VADD, BUCKET, CONFIG)
    assert table.path.exists() and not table.path.is_file()


def test_an_unreadable_table_is_left_alone(table, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    shutil.copy(VERSION_1, table.path)
    monkeypatch.setattr(Path, "read_bytes", refuse)  # Permissions would not stop root.
    with pytest.raises(Unusable, match=r"cannot be read \(Permission denied\)"):
        table.add(VADD, BUCKET, CONFIG)
    assert table.path.read_text() == VERSION_1.read_text()


def test_a_failed_write_leaves_the_old_table(table, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    table.add(VADD, "old", None)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Unusable, match="No space left"):
        table.add(VADD, "new", None)
    assert table.read(VADD) == {"old": None}


def test_threads_and_processes_keep_each_others_entries(table):
    code = f"""
import os
from pathlib import PosixPath
from pmpp.ops.vadd.op import OP as VADD
from pmpp.tuning.table import Table
writer = 2 * bool(os.fork()) + bool(os.fork())
for index in range(20):
    {table!r}.add(VADD, f"process {{writer}} {{index}}", None)
"""
    # The output ends only when the last of the four has.
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: table.add(VADD, f"thread {index}", None), range(40)))
    assert len(table.read(VADD)) == 4 * 20 + 40
