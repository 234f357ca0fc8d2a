"""The benchmark's cases and targets. The groups that matter most run first."""

from pmpp.bench.groups import (
    attention,
    compiled_models,
    compiled_ops,
    converted,
    cpu,
    experts,
    grayscale,
    host,
    invariance,
    layers,
    matmul,
    on_policy,
    products,
    routes,
    submissions,
    sweeps,
    vadd,
)

_MODULES = (
    *(compiled_models, invariance, compiled_ops, products, experts, converted, attention),
    *(on_policy, layers, vadd, grayscale, sweeps, routes, matmul, host, cpu, submissions),
)
GROUPS = tuple(group for module in _MODULES for group in module.GROUPS)
