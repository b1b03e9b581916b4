"""Eager PyTorch on CPUs and GPUs. XLA's backend overrides parts of it."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from util.backends.processes import Processes
from util.errors import UsageError

_HOST_ROOM = 4 << 30  # a CPU gains nothing from more, and a job's limit may be far below what the host has free


class EagerBackend(Processes):
    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")

    def start(self, device: str | None, dist_url: str = "env://") -> None:
        self.device = self._choose_device(device)
        # torch 2.9 deprecates the TF32 switches below, which its own compiler still reads.
        warnings.filterwarnings("ignore", "Please use the new API settings")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        else:
            keep_freed_memory()
        self._join_group("nccl" if self.device.type == "cuda" else "gloo", dist_url)

    def _choose_device(self, name: str | None) -> torch.device:
        try:
            device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        except RuntimeError:
            raise UsageError(f'--device "{name}" is not a device: use cpu, cuda, cuda:N or mps') from None
        if device.type == "xla":
            raise UsageError("use --xla, not --device xla")
        if device.type == "cuda":
            index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
            if index >= torch.cuda.device_count():
                raise UsageError(f"GPU {index} is needed, but {torch.cuda.device_count()} are here: use --device cpu")
            return torch.device("cuda", index)
        if device.type != "cpu" and not (device.type == "mps" and torch.backends.mps.is_available()):
            raise UsageError(f"--device {name} is not available here: use --device cpu")
        return device

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device_count} × {torch.cuda.get_device_name(self.device)}"
        threads = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
        return f"{self.device_count} × {self.device.type.upper()}{threads}"

    # Models

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module], fsdp: bool) -> None:
        if not fsdp or self.world_size == 1:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        from util.backends.scalars import replicate_scalars

        mesh = init_device_mesh(self.device.type, (self.world_size,))
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]  # FSDP needs dense weights
        scalars = replicate_scalars(model, mesh)
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)

    def replicate(self, module: nn.Module) -> nn.Module:
        """`module`, made to average its gradients over the ranks during the backward pass."""
        if self.world_size == 1 or is_sharded(module):
            return module
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)

    def recomputed(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """`function(*inputs)`, whose activations are computed again in the backward pass and not kept."""
        return checkpoint(function, *inputs, use_reentrant=False)

    def reduce_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Nothing is left to do here: DDP and FSDP reduce during the backward pass."""

    def like(self, value: Tensor, parameter: Tensor) -> Tensor:
        """A whole CPU tensor, placed, laid out and sharded as `parameter` is."""
        if hasattr(parameter, "placements"):
            from torch.distributed.tensor import distribute_tensor

            sharded: Any = parameter
            return distribute_tensor(value.to(self.device), sharded.device_mesh, sharded.placements)
        return torch.empty_like(parameter, requires_grad=False).copy_(value)

    # Steps

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def has_bf16(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
        return self.device.type == "cpu" and native is not None and native()

    def allow_tf32(self, allowed: bool) -> None:
        """Whether a GPU may round the inputs of fp32 products to 10 bits."""
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if allowed else "highest")
            torch.backends.cudnn.allow_tf32 = allowed

    @contextmanager
    def full_fp32(self) -> Iterator[None]:
        """Inside it no product is rounded to TF32, whatever the run's precision."""
        products, convolutions = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(products)
            torch.backends.cudnn.allow_tf32 = convolutions

    def autocast(self, device: torch.device, precision: str) -> AbstractContextManager[Any]:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        return torch.autocast(device.type, dtype) if dtype else nullcontext()

    def send(self, batch: Any, device: torch.device) -> Any:
        """A batch of nested tensors, on the device."""
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)

    def prefetched(self, loader: Iterable[Any], device: torch.device) -> Generator[Any, None, None]:
        """A step never waits for a GPU, so the next batch is made and copied beside it, on a stream of its own."""
        if device.type != "cuda":
            yield from loader
            return
        main, side, batches = torch.cuda.current_stream(device), torch.cuda.Stream(device), iter(loader)
        side.wait_stream(main)
        try:
            while True:
                with torch.cuda.stream(side):
                    batch = self.send(next(batches, None), device)
                if batch is None:
                    return
                main.wait_stream(side)
                tree_map_only(Tensor, lambda tensor: tensor.record_stream(main), batch)  # or its memory is reused
                yield batch
        finally:
            getattr(batches, "close", lambda: None)()

    def fetch(self, nested: Any) -> Any:
        """Whole CPU copies of nested tensors. Every rank must call it, because sharded tensors are gathered."""
        return tree_map_only(Tensor, lambda tensor: whole(tensor.detach()).to("cpu", copy=True), nested)

    def changing(self, numbers: list[float], device: torch.device) -> Sequence[Any]:
        """Numbers that differ from step to step, in the form in which they may enter a computation."""
        return numbers

    def run_pending(self) -> None:
        """XLA's `sync`, or `mark_step`: it ends the graph and runs it. Eager PyTorch has nothing pending."""

    # Diagnosis

    def is_out_of_memory(self, error: BaseException) -> bool:
        signs = ("can't allocate memory", "RESOURCE_EXHAUSTED", "out of memory", "_ALLOC_FAILED", "std::bad_alloc")
        return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)

    def memory_bytes(self) -> int:
        """The peak so far."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            return 0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def free_bytes(self) -> int | None:
        """What a step may take on one device, if that can be told."""
        if self.device.type != "cuda":
            return _HOST_ROOM
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(0.95 * (torch.cuda.mem_get_info(self.device)[0] + cached))  # NCCL and cuBLAS take some too

    def compilations(self) -> int:
        return 0

    def fallbacks(self) -> list[str]:
        return []

    def debug_report(self) -> str:
        return ""


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def is_sharded(module: nn.Module) -> bool:
    return any(hasattr(inner, "set_requires_gradient_sync") for inner in module.modules())


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, so each step would fault its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def release_freed_memory() -> None:
    """Undoes `keep_freed_memory`, with the thresholds that glibc itself settles on in a program with large arrays."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # <malloc.h>
        libc = ctypes.CDLL(None)
        for setting, value in {mmap_max: 65536, mmap_threshold: 32 << 20, trim_threshold: 64 << 20}.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
