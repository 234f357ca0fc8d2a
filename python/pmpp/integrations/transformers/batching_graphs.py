"""CUDA graphs and asynchronous batching in `generate_batch`, for a model on pmpp's attention.

`transformers` turns both on only for FlashAttention. `attention_batching.extend` installs these
wrappers, each of which takes the library's own function first.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pmpp.graphs.recording import recording
from pmpp.integrations.transformers.attention_choice import is_ours
from pmpp.invariance.state import is_batch_invariant_enabled

_LOGGER = logging.getLogger("pmpp")
#: Whether this thread is making a manager for a model on a GPU. The defaults see only its config.
_starting = threading.local()
#: The model runners whose step has been captured once.
_CAPTURABLE: weakref.WeakSet[Any] = weakref.WeakSet()


def note_model(model: Any) -> None:
    _starting.is_on_gpu = model.device.type == "cuda"


def defaults_to_graphs(theirs: Callable[..., bool], config: Any = None, **kwargs: Any) -> bool:
    return (is_ours(config) and getattr(_starting, "is_on_gpu", False)) or theirs(config, **kwargs)


def capture(
    theirs: Callable[..., Any], runner: Any, forward: Any, stream: Any, model: Any, *inputs: Any
) -> None:
    """Runs the first step eagerly, and then tries a capture from whose failure torch recovers.

    A model that reads a tensor on the host, as torch's fp32 experts do, goes on without graphs.
    """
    if runner in _CAPTURABLE or not is_ours(model.config):
        return theirs(runner, forward, stream, model, *inputs)  # type: ignore[no-any-return]
    with torch.cuda.stream(stream):
        forward(model, *inputs)
        try:
            with recording(model.device):
                forward(model, *inputs)
            _CAPTURABLE.add(runner)
        except RuntimeError as error:
            _LOGGER.info("pmpp: %s runs without CUDA graphs: %s", type(model).__name__, error)
            runner.use_cuda_graph_varlen = runner.use_cuda_graph_decode = False


def graph_key(theirs: Callable[..., tuple[int, ...]], inputs: Any) -> tuple[int, ...]:
    """A manager that is kept for later calls must not replay torch's kernels in the mode."""
    return *theirs(inputs), is_batch_invariant_enabled()


def step(theirs: Callable[..., Any], processor: Any, model: Any) -> Any:
    if is_ours(model.config):
        _follow_current_stream(processor.inputs_and_outputs)
    return theirs(processor, model)


def warm_up(
    theirs: Callable[..., Any], runner: Any, model: Any, num_q_tokens: int, max_kv_read: int | None
) -> Any:
    if not is_ours(model.config):
        return theirs(runner, model, num_q_tokens, max_kv_read)
    # Older versions attend to a sequence that fills the whole cache, which takes many seconds.
    if max_kv_read is not None:
        max_kv_read = min(max_kv_read, runner.cb_config.kv_padding_interval_size)
    _follow_current_stream(runner.inputs_and_outputs)
    seconds = theirs(runner, model, num_q_tokens, max_kv_read)
    # They also let the next step overwrite the inputs that this one is still reading.
    if (stream := runner.inputs_and_outputs.compute_stream) is not None:
        stream.synchronize()
    return seconds


def _follow_current_stream(inputs: Any) -> None:
    """The library clears and fills a step's inputs on the current stream, and reads them on others.

    Those do not wait for it, so on a busy GPU a step could run on cleared or stale tokens.
    """
    if (stream := getattr(inputs, "h2d_stream", inputs.compute_stream)) is not None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
