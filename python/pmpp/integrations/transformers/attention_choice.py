"""Which models' attention runs on pmpp's, and which of them need no square mask."""

import functools
import inspect
import sys
from typing import Any

import torch

from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.torch_private.tracers import constant_when_compiled

NAME, PAGED_NAME = "pmpp", "paged|pmpp"
#: The implementations that a model may get without asking for any.
DEFAULTS = "sdpa", "eager", "paged|sdpa", "paged|eager"


def is_ours(config: Any) -> bool:
    return config is not None and config._attn_implementation in (NAME, PAGED_NAME)


@constant_when_compiled  # Every compiled graph is already guarded on the mode.
def is_routed(device_type: str) -> bool:
    """Whether the calling thread is in the mode, and the mode serves this type of device."""
    is_on = is_batch_invariant_enabled()  # Only then have the routes been imported.
    return is_on and device_type == sys.modules["pmpp.invariance.install"].DEVICE_TYPE


@constant_when_compiled
def takes_over(name: str, config_class: type, device_type: str) -> bool:
    """Whether the mode replaces the implementation `name` in the models of this config."""
    if name not in DEFAULTS or not is_routed(device_type):
        return False
    registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(name)
    if registered is not None and not is_stock(registered):
        return False
    if name.endswith("sdpa"):  # Context parallelism puts a function of its own in torch's place.
        return inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention)
    # Eager attention is the default only of models that refuse sdpa. Each has a function of its
    # own, and only support for other libraries' kernels shows that its arguments say it all.
    refuses_sdpa = not all(each._supports_sdpa for each in _models(config_class))
    return refuses_sdpa and leaves_masks_unread(config_class)


@constant_when_compiled
def is_stock(function: object) -> bool:
    """False for a function that the program has put in the place of the library's."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("transformers.")


@constant_when_compiled
def leaves_masks_unread(config_class: type) -> bool:
    """Whether the models of this config run on FlashAttention and on a server's own attention."""
    models = _models(config_class)
    return bool(models) and all(
        each._supports_flash_attn and each._supports_attention_backend for each in models
    )


@functools.cache
def _models(config_class: type) -> list[Any]:
    """The library's model classes for a config. A config does not name them."""
    name = config_class.__module__.replace(".configuration_", ".modeling_")
    if not name.startswith("transformers.models.") or name not in sys.modules:
        return []
    members = [each for each in vars(sys.modules[name]).values() if isinstance(each, type)]
    return [each for each in members if getattr(each, "config_class", None) is config_class]
