"""Builds small models of `transformers`, and checks batch, padding, packing and decode in the mode.

A run of all models writes docs/model-table.md.
"""

import functools
import json
import random
import shutil
import time
from importlib.metadata import version
from pathlib import Path

import torch
from support.invariance import DEVICE

from pmpp.invariance import install
from trust import workers
from trust.models import checks, inputs, table


def check_if_free(model, folder):
    """Every worker goes through all models, and takes those that no other has taken."""
    path = folder / "{}.{}".format(*model)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return
    print("==", *model, flush=True)
    install.DEVICE_TYPE, began = DEVICE, time.monotonic()
    result = checks.check(*model) | {"seconds": time.monotonic() - began}
    if DEVICE == "cuda":
        torch.cuda.synchronize()  # A spoilt context is charged to this model.
    path.write_text(json.dumps(result) + "\n")


def run(models, options, check=check_if_free):
    """Each model's result, which is printed as it arrives."""
    folder, results = options.logs / "each", {}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # Neighbours in the list need the same kernels, and would all compile them at once.
    order = random.Random(0).sample(models, len(models))
    check = functools.partial(check, folder=folder)
    jobs = range(min(options.jobs, len(models)))
    shards = [workers.Shard(options.logs / f"{job}.log", check, order) for job in jobs]

    def add(model, result):
        results[model] = {"kind": model[0], "name": model[1], "warnings": [], **result}
        print(table.line(results[model]), flush=True)

    def collect():
        for model in models:
            path = folder / "{}.{}".format(*model)
            if model not in results and path.exists() and (text := path.read_text()).endswith("\n"):
                add(model, json.loads(text))

    workers.run(shards, time.monotonic() + options.timeout, watch=collect)
    collect()
    for shard in shards:
        for model, error in zip(order, shard.errors, strict=False):
            if error:
                add(model, {"checks": {"run": (checks.FAILS, f"raises {error[:200]}")}})
    for model in models:
        if model not in results:
            add(model, {"checks": {"run": (checks.FAILS, "ran out of time")}})
    return [results[model] for model in models]


def main(arguments):
    parser = workers.parser_for("models", __doc__, seconds=3600)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a model type, or a kind of model")
    parser.add_argument(
        "--load", type=Path, nargs="+", metavar="RESULTS", help="write the page from these, and end"
    )
    parser.add_argument("--page", type=Path, default=table.PAGE, metavar="FILE")
    options = parser.parse_args(arguments)
    if options.load:
        options.page.write_text(table.page([json.loads(x.read_text()) for x in options.load]))
        return 0
    if unknown := set(options.names).difference(*inputs.MODELS):
        parser.error(f"no model or kind is named {', '.join(sorted(unknown))}")
    models = [each for each in inputs.MODELS if not options.names or set(each) & set(options.names)]

    workers.build_once([DEVICE])
    saved = {
        "card": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU",
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "models": run(models, options),
    }
    path = options.logs / "results.json"
    path.write_text(json.dumps(saved, indent=1))
    if DEVICE == "cuda" and not options.names:
        options.page.write_text(table.page([saved]))
    print(*table.counts(saved["models"]), f"Saved in {path}.", sep="\n")
    problems = [table.line(each) for each in saved["models"] if table.is_unexpected(each)]
    return workers.report(problems, options.logs)
