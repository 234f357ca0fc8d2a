"""Gives `transformers` pmpp's attention, and extends `convert` and the invariance mode to it.

Importing this does not import that library. Each part waits until the program does.
"""

import sys

from pmpp.integrations.transformers import (
    attention,
    attention_batching,
    attention_layout,
    hub_layers,
    invariant_experts,
    mlp,
    recurrent,
)
from pmpp.invariance.state import add_installer
from pmpp.nn.conversion import FUSERS
from pmpp.registration.after_import import after_import


def _add_experts() -> None:
    from pmpp.integrations.transformers import experts

    FUSERS.append(experts)
    sys.modules["pmpp.nn.fusing.experts"] = experts
    add_installer(invariant_experts.install)


def _add_attention() -> None:
    attention.register()
    add_installer(attention.install)


def _add_masks() -> None:
    attention.register_mask()
    add_installer(attention.install_masks)


FUSERS.append(mlp)
# The pickles of version 0.2.0 name these modules, and `experts` above, by their old paths.
sys.modules["pmpp.nn.fusing"], sys.modules["pmpp.nn.fusing.mlp"] = sys.modules[__name__], mlp
after_import(invariant_experts.MODULE, _add_experts)
after_import(attention.MODULE, _add_attention)
after_import(attention_layout.MODULE, _add_masks)
after_import(attention_batching.MODULE, attention_batching.extend)
after_import(recurrent.MODULE, lambda: add_installer(recurrent.install))
after_import("kernels", lambda: add_installer(hub_layers.install))
