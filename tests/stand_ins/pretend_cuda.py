"""A pretend CUDA device: CPU tensors whose storage is marked, and which say that they are on `cuda:0`.

    PYTHONPATH=.:tests python -m stand_ins.pretend_cuda main_pretrain.py --max_steps 4

Mixing devices raises, as on a GPU, and each wait for the device in a run's steady steps is counted by its source line.
It knows nothing of CUDA's kernels, its autocast lists, races between streams, torch.compile or NCCL.
"""

import runpy
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torchvision.io
from stand_ins.steady_steps import steady_steps
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from util import misc

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# The host needs these operators' values, or the size of their output, before it can go on.
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PROPERTIES = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor if tensor.is_sparse else tensor.untyped_storage()  # a sparse tensor has none of its own


def on_device(tensor):
    """The mark is on the storage, so views, `detach` and `.data` share it."""
    return getattr(_storage(tensor), "is_pretend_cuda", False)


def _tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


class Device:
    def __init__(self):
        self.waits = Counter()  # "file:line: cause"
        self.operators = 0  # that ran on the device
        self.is_steady = self.on_side_stream = False
        self.asked_for = None  # whether the running call names the device (True), the host (False), or neither
        self.has_device_input = False  # then so is what the running call makes from nothing, as in a backward pass

    def wait(self, cause):
        if self.is_steady:
            files = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(sys._getframe()))
            ours = ((file, line) for file, line in files if file.is_relative_to(ROOT) and file.parent != HERE)
            file, line = next(place for place in ours if "site-packages" not in place[0].parts)
            self.waits[f"{file.relative_to(ROOT)}:{line}: {cause}"] += 1


class _Operators(TorchDispatchMode):
    """Sees each ATen operator, the backward pass's too. It checks the inputs, and marks the outputs."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        # `lift_fresh` hands on a tensor that was just made from Python's numbers, so that is no input.
        inputs = [] if operator is aten.lift_fresh.default else _tensors((args, kwargs))
        uses_device = any(map(on_device, inputs))
        if uses_device and device.asked_for is None:
            device.operators += 1
            self._check(operator, args, kwargs, inputs)
        result = operator(*args, **kwargs)
        by_default = uses_device if inputs else device.has_device_input
        if by_default if device.asked_for is None else device.asked_for:
            given = [_storage(tensor) for tensor in inputs]
            for storage in map(_storage, _tensors(result)):
                if not any(storage is old for old in given):  # what is written in place stays where it is
                    storage.is_pretend_cuda = True
        return result

    def _check(self, operator, args, kwargs, inputs):
        family = operator.overloadpacket
        takes_numbers = family not in (aten.cat, aten.stack)  # a host tensor of no dimension counts as a number
        on_host = [tensor for tensor in inputs if not on_device(tensor) and (tensor.ndim or not takes_numbers)]
        if family is aten.copy_:
            is_non_blocking = args[2:] and args[2]
            if on_device(args[0]) != on_device(args[1]) and not is_non_blocking:
                self.device.wait("a blocking copy")
        elif family in INDEXING and on_device(args[0]):  # indices may come from the host, by a blocking copy
            if on_host or any(index.dtype == torch.bool for index in _tensors(args[1])):
                self.device.wait("indexing by a mask, or from the host")
        elif on_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")
        elif kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' generator in {operator}, but found 'cpu'")
        elif READS_VALUES.intersection(operator.tags) or family is aten._linalg_check_errors:
            self.device.wait(family.__name__)


class _Calls(TorchFunctionMode):
    """Sees each call of torch's Python interface, and keeps the word `cuda` from reaching the real library."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device, kwargs, name = self.device, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and function in PROPERTIES and on_device(args[0]):
            return PROPERTIES[function]
        if name in ("__get__", "__set__", "device", "_parse_to"):  # these only pass a device's name around
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and on_device(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and on_device(args[0]):  # it reads the memory without an operator
            device.wait("tolist")
        before = device.asked_for, device.has_device_input
        try:
            if name in ("to", "cpu", "cuda"):
                return self._move(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
            sources = args[:1] if name in ("__getitem__", "__setitem__") else _tensors((args, kwargs))
            device.has_device_input = any(map(on_device, sources))
            if kwargs.get("device") is not None:
                device.asked_for, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
                if device.asked_for and kwargs.get("generator") is not None:
                    raise RuntimeError(f"Expected a 'cuda' generator in {name}, but found 'cpu'")
            if name == "as_tensor" and isinstance(args[0], Tensor) and device.asked_for is not None:
                return self._move(args[0], CUDA if device.asked_for else "cpu", kwargs.get("dtype"))
            if self._uploads_python_data(name, args):
                device.wait("a tensor made from the host's numbers")
            return function(*args, **kwargs)
        finally:
            device.asked_for, device.has_device_input = before

    def _uploads_python_data(self, name, args):
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return on_device(args[0]) and any(type(index).__name__ in ("list", "ndarray") for index in indices)
        if name == "new_tensor" and self.device.asked_for is None:
            return on_device(args[0])
        return name in ("tensor", "as_tensor", "new_tensor") and self.device.asked_for

    def _move(self, tensor, *args, copy=False, **kwargs):
        target, dtype, is_non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        self.device.asked_for = on_device(tensor) if target is None else target.type == "cuda"
        moves = self.device.asked_for != on_device(tensor)
        if moves and not is_non_blocking:
            self.device.wait(f"a blocking copy to {target.type}")
        return tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format)


def _patches(device):
    """What the modes do not see: (owner, name, replacement)."""
    autocast, group, decode = torch.autocast, torch._C._group_tensors_by_device_and_dtype, torchvision.io.decode_jpeg

    class Stream:
        def __init__(self, *_):
            self.is_side = device.on_side_stream

        def wait_stream(self, other):
            """The device waits, and the host goes on."""

        def is_capturing(self):
            return False

        def synchronize(self):
            if not self.is_side:  # the JPEG decoder's own stream has none of a step's work queued
                device.wait("synchronize")

    def on_stream(stream):
        return patch.object(device, "on_side_stream", True)

    def record_stream(tensor, stream):
        assert on_device(tensor), "only a CUDA tensor has a stream"

    def pin_memory(tensor, *_):
        assert not on_device(tensor), "only a CPU tensor can be pinned"
        return tensor

    def grouped(lists, *rest):
        groups = group(lists, *rest).items()
        return {(CUDA if on_device(found[0][0][0]) else place, dtype): found for (place, dtype), found in groups}

    def decode_jpeg(files, mode, target):
        return [image.to(target, non_blocking=True) for image in decode(files, mode)]

    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": "pretend GPU"}
    answers |= {"is_bf16_supported": True, "is_current_stream_capturing": False, "max_memory_allocated": 0}
    answers |= {"mem_get_info": (80 * 10**9,) * 2, "memory_reserved": 0, "memory_allocated": 0}
    answers |= {"set_device": None, "manual_seed": None}  # the device draws from the CPU's generator
    return [
        # One GPU is here.
        *((torch.cuda, name, lambda *_, answer=answer, **__: answer) for name, answer in answers.items()),
        # Work is done at once, so streams order nothing. They only tell whose work a wait is for.
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "current_stream", Stream),
        (torch.accelerator, "current_stream", Stream),
        (torch.cuda, "stream", on_stream),
        (torch.cuda, "synchronize", lambda *_: device.wait("synchronize")),
        (Tensor, "record_stream", record_stream),
        # DataLoader pins only where there is an accelerator, and its pinning thread selects that first.
        (torch.accelerator, "is_available", lambda: True),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch.accelerator, "set_device_index", lambda index: None),
        (Tensor, "pin_memory", pin_memory),
        # The kernels are the CPU's, and only the CPU's autocast reaches them.
        (torch, "autocast", lambda kind, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        # Fused optimizers and clipping ask C++ where tensors are, and then move their scalars there.
        (torch._C, "_group_tensors_by_device_and_dtype", grouped),
        # nvJPEG takes files on the host, and leaves images on the device.
        (torchvision.io, "decode_jpeg", decode_jpeg),
        # A recipe leaves its device selected for the rest of the process.
        (misc.backend(), "device", misc.backend().device),
    ]


@contextmanager
def pretend_cuda():
    """Yields the `Device`. Inside, `--device cuda` works in this thread."""
    device = Device()
    with ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "highest")  # the default, which a recipe lowers on a GPU
        for owner, name, replacement in _patches(device):
            stack.enter_context(patch.object(owner, name, replacement))
        with steady_steps(partial(setattr, device, "is_steady")), _Calls(device), _Operators(device):
            yield device


if __name__ == "__main__":
    script = runpy.run_path(sys.argv[1])
    with pretend_cuda() as gpu:
        script["main"](sys.argv[2:])
    print("\n".join(f"{count} × {wait}" for wait, count in gpu.waits.items()) or "no waits")
