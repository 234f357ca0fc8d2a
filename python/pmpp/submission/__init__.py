"""Standalone files for KernelBot: `assemble` writes one, and the modules that it embeds run it."""
