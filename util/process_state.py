"""A command may change its process, which ends with it. A call from Python puts everything back."""

import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from util import misc
from util.backends.eager import release_freed_memory

GLOBAL_GENERATORS = threading.RLock()  # for whoever seeds them, since XLA replicas can be threads


@contextmanager
def random_state_kept() -> Iterator[None]:
    """That of Python, of NumPy, and of torch on the CPU."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def process_state_restored(is_nested: bool) -> Iterator[None]:
    """`is_nested` if a run goes on around it, whose `on_epoch` has made the call."""
    with ExitStack() as stack:
        stack.enter_context(random_state_kept())
        stack.enter_context(warnings.catch_warnings())
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch.distributed wraps it
        stack.callback(misc.XLA_CFG.update, dict(misc.XLA_CFG))
        stack.callback(vars(misc.backend()).update, dict(vars(misc.backend())))
        if not is_nested:
            stack.callback(release_freed_memory)
        if torch.cuda.is_available():
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def _restore_environment(before: dict[str, str]) -> None:
    still_needed = {"PJRT_DEVICE"} if "torch_xla" in sys.modules else set()
    for name in os.environ.keys() - before.keys() - still_needed:
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
