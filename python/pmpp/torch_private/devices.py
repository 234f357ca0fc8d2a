"""The state of CUDA, at less cost than its public forms. Each is read at every Triton launch."""

import functools

import torch

#: `leave(enter(index))` is `torch.cuda.device(index)`, in a fifth of the time.
enter, leave = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device

#: `torch.backends.cuda.matmul.fp32_precision`, without its two Python frames.
fp32_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
#: The same for `torch.backends.cudnn.conv.fp32_precision`.
convolution_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv")
