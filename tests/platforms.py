"""Runs on the CPU the program that a function becomes for a GPU."""

import jax
from jax import export


def as_for_cuda(function):
    """In place of `jax.jit`. Every choice by platform falls as it does for an NVIDIA card."""

    def run(*arguments):
        anywhere = [export.DisabledSafetyCheck.platform()]
        lower = export.export(jax.jit(function), platforms=["cuda"], disabled_checks=anywhere)
        return jax.jit(lower(*arguments).call)(*arguments)

    return run
