"""Records a CUDA graph, and leaves torch usable if that fails."""

import contextlib
import ctypes
import functools
import gc
import warnings
from collections.abc import Iterator

import torch

_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, does not wait for the GPU, and seldom empties torch's cache."""
    free, total = torch.cuda.mem_get_info(device)
    if free < total // 2:  # A graph cannot use cached memory, nor free it once it has begun.
        torch.cuda.empty_cache()
    stream = _side_stream(device)
    stream.wait_stream(caller := torch.cuda.current_stream(device))
    with torch.cuda.stream(stream), contextlib.ExitStack() as stack:
        if gc.isenabled():  # Collecting some other graph would spoil the capture.
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(caller.wait_stream, stream)
        # A capture makes generator state that all graphs share, in inference mode or out of it.
        with torch.inference_mode(False):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):
                _end(graph, stream)
            raise
        _end(graph, stream)


def _end(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _end_an_empty_capture(graph, stream)
            raise


def _end_an_empty_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """After a failed capture, torch 2.11 leaves its allocators and generator in capture mode.

    Ending an empty capture on the same graph resets them.
    """
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
    driver.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL)
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    if torch.cuda.is_current_stream_capturing():  # A later torch refuses that second end.
        driver.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
