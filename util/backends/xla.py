"""XLA: one replica for each device, or one SPMD process over all of them. The only file that imports torch_xla."""

import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from models.lora import FROZEN
from util.backends.eager import EagerBackend
from util.backends.messages import exchange
from util.backends.xla_builds import why_no_xla
from util.cache import cache_folder
from util.errors import UsageError


def _has_tpu() -> bool:
    """Judged by the local PCI devices alone: libtpu's own probe asks cloud metadata hosts."""
    google, tpus = "0x1ae0", {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
    return any(
        (card / "vendor").read_text().strip() == google and (card / "device").read_text().strip() in tpus
        for card in Path("/sys/bus/pci/devices").glob("*")
    )


os.environ.setdefault("PJRT_DEVICE", "TPU" if _has_tpu() else "CPU")  # torch_xla reads it on import
try:
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
except ImportError as error:
    raise UsageError(why_no_xla(error)) from None


def on_cpu() -> bool:
    return os.environ["PJRT_DEVICE"] == "CPU"


def require_one_cpu_device() -> None:
    if int(os.environ.get("CPU_NUM_DEVICES", 1)) > 1:
        raise UsageError(
            "CPU_NUM_DEVICES is above 1, and XLA replicas on several CPU devices hang at their first collective. "
            "Add --spmd to use all of them from one process"
        )


def launch(worker: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Calls `worker(index, *arguments)` once for each device."""
    if on_cpu():
        require_one_cpu_device()
    torch_xla.launch(worker, arguments, debug_single_process=on_cpu())


def add_step_closure(closure: Callable[[], None]) -> None:
    xm.add_step_closure(closure)


def _set_matrix_precision(precision: str) -> None:
    torch_xla._XLAC._xla_set_mat_mul_precision(precision)  # its public wrapper logs a warning at every call


class XlaBackend(EagerBackend):
    """Replicas can be threads of one process, so rank and device are asked of the runtime and never stored.

    XLA's CPU devices in different processes do not know of each other, and their collectives silently do nothing.
    There the inherited gloo collectives serve.
    """

    def __init__(self) -> None:
        self._host_group, self._owns_group = None, False
        self._mesh: Any = None
        self._partitions: dict[int, tuple[str | None, ...]] = {}
        self._matrix_precision, self._threads_in_fp32, self._switching = "default", 0, threading.Lock()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch_xla.device()

    @property
    def _native(self) -> bool:
        """Whether there are other replicas, and XLA's own collectives reach them."""
        return not on_cpu() and xr.world_size() > 1

    @property
    def rank(self) -> int:
        return xr.global_ordinal() if self._native else super().rank

    @property
    def world_size(self) -> int:
        return xr.world_size() if self._native else super().world_size

    @property
    def local_rank(self) -> int:
        return xr.local_ordinal() if self._native else super().local_rank

    @property
    def device_count(self) -> int:
        return self.world_size if self._mesh is None else int(self._mesh.size())

    @property
    def votes_are_cheap(self) -> bool:
        return not self._native

    def start(self, device: str | None, dist_url: str = "env://") -> None:
        if on_cpu():
            self._join_group("gloo", dist_url)
        elif self._native:
            os.environ["LOCAL_WORLD_SIZE"] = str(xr.local_device_count())  # they share the host's cores
        metrics.clear_all()

    def enable_compilation_cache(self) -> None:
        """On disk, for the next start. Call it after `allow_tf32`: a graph's key leaves out the matrix precision."""
        if on_cpu() or "XLA_PERSISTENT_CACHE_PATH" in os.environ:
            return
        # Entries are not written atomically, so no two processes share a folder.
        folder = cache_folder() / "xla" / f"{self._matrix_precision}-{xr.process_index()}"
        with suppress(OSError):  # without a cache, the run only starts more slowly
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["XLA_PERSISTENT_CACHE_PATH"] = str(folder)  # `initialize_cache` fails on a second thread

    def use_spmd(self, tensor_parallel: int) -> None:
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch_xla")
        if not xr.is_spmd():
            xr.use_spmd()
        devices = xr.global_runtime_device_count()
        if xr.process_count() > 1:
            raise UsageError("--spmd runs on one host. On a TPU pod, leave it out to get one replica for each device")
        if devices % tensor_parallel:
            raise UsageError(f"--tensor_parallel {tensor_parallel} does not divide the {devices} devices")
        self._mesh = xs.Mesh(np.arange(devices), (devices // tensor_parallel, tensor_parallel), ("data", "model"))

    def describe(self) -> str:
        kind = "XLA's CPU device (no TPU was found)" if on_cpu() else f"XLA {xr.device_type()}"
        mesh = "" if self._mesh is None else ", SPMD mesh of {} data × {} model".format(*self._mesh.mesh_shape)
        return f"{self.device_count} × {kind}{mesh}"

    def gather(self, name: str, value: Any) -> list[Any]:
        if not self._native:
            return super().gather(name, value)
        payloads = exchange(pickle.dumps(value), self.rank, partial(xm.rendezvous, name), self._add_up)
        return [pickle.loads(payload) for payload in payloads]

    def _add_up(self, words: Tensor) -> Tensor:
        total = xm.all_reduce(xm.REDUCE_SUM, words.to(self.device))
        self.run_pending()
        return total.cpu()

    def broadcast(self, name: str, value: Any) -> Any:
        if not self._native:
            return super().broadcast(name, value)
        return self.gather(name, value if self.rank == 0 else None)[0]

    def reduce(self, name: str, values: Tensor, maximum: bool = False) -> Tensor:
        if not self._native:
            return super().reduce(name, values, maximum)
        stacked = torch.stack(self.gather(name, values.clone()))  # a view would be pickled with all of its base
        return stacked.amax(0) if maximum else stacked.sum(0)

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        if self._native:
            return xm.all_reduce(xm.REDUCE_SUM, tensor.detach())
        self.run_pending()
        return super().sum_on_device(tensor.cpu()).to(tensor.device)

    @torch.no_grad()
    def copy_from_master(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        if self._native and tensors:
            xm.collective_broadcast(tensors)
        elif self.world_size > 1:
            for tensor, value in zip(tensors, self.broadcast("weights", self.fetch(tensors)), strict=True):
                tensor.copy_(value)
        self.run_pending()

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module], fsdp: bool) -> None:
        if self._mesh is None:
            return
        used_axes: set[str | None] = set()
        for name, parameter in model.named_parameters():
            axes = _partition(name, parameter.shape, self._mesh.mesh_shape, fsdp)
            used_axes.update(axes)
            if any(axes):
                self._partitions[id(parameter)] = axes
                xs.mark_sharding(parameter, self._mesh, axes)
        if self._mesh.mesh_shape[1] > 1 and "model" not in used_axes:
            raise UsageError("--tensor_parallel splits a ViT's attention and MLP layers, and this model has none")

    def replicate(self, module: nn.Module) -> nn.Module:
        return module

    def recomputed(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        from torch_xla.utils.checkpoint import checkpoint  # its barrier keeps XLA from merging the two passes

        return checkpoint(function, *inputs)

    @torch.no_grad()
    def reduce_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        if self._native:
            xm.reduce_gradients(optimizer)
        elif self.world_size > 1:
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            flat = self.sum_on_device(torch.cat([gradient.flatten() for gradient in gradients])) / self.world_size
            for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))

    def like(self, value: Tensor, parameter: Tensor) -> Tensor:
        placed = value.to(parameter.device)
        if id(parameter) in self._partitions:
            xs.mark_sharding(placed, self._mesh, self._partitions[id(parameter)])
        return placed

    def seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed)

    def has_bf16(self) -> bool:
        return not on_cpu()

    def allow_tf32(self, allowed: bool) -> None:
        """A TPU's counterpart: by default it rounds the inputs of fp32 products to bf16."""
        self._matrix_precision = "default" if allowed else "highest"
        _set_matrix_precision(self._matrix_precision)

    @contextmanager
    def full_fp32(self) -> Iterator[None]:
        # The setting is the process's, and is read when a graph is compiled.
        self.run_pending()
        with self._switching:
            self._threads_in_fp32 += 1
            _set_matrix_precision("highest")
        try:
            yield
            self.run_pending()
        finally:
            with self._switching:
                self._threads_in_fp32 -= 1
                if not self._threads_in_fp32:
                    _set_matrix_precision(self._matrix_precision)

    def send(self, batch: Any, device: torch.device) -> Any:
        def place(tensor: Tensor) -> Tensor:
            placed = tensor.to(device)
            if self._mesh is not None and tensor.ndim and len(tensor) % self._mesh.mesh_shape[0] == 0:
                xs.mark_sharding(placed, self._mesh, ("data",) + (None,) * (tensor.ndim - 1))
            return placed

        return tree_map_only(Tensor, place, batch)

    def fetch(self, nested: Any) -> Any:
        self.run_pending()  # one graph for all that is pending, not one for each tensor
        leaves, layout = tree_flatten(nested)
        on_device = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.device.type == "xla"]
        copies = torch_xla._XLAC._xla_get_cpu_tensors([leaves[i] for i in on_device])
        for index, copy in zip(on_device, copies, strict=True):
            leaves[index] = copy
        return super().fetch(tree_unflatten(leaves, layout))

    def changing(self, numbers: list[float], device: torch.device) -> Sequence[Any]:
        # A Python number shapes the graph whenever it is 0, 1 or equal to another. A run would compile again when
        # Adam's bias correction reaches 1, or when two layers' decays round to the same value.
        return torch.tensor(numbers).to(device).unbind()

    def run_pending(self) -> None:
        torch_xla.sync()

    def memory_bytes(self) -> int:
        if on_cpu() or self._mesh is not None:
            return super().memory_bytes()
        return xm.get_memory_info(self.device)["peak_bytes_used"]

    def free_bytes(self) -> int | None:
        if on_cpu():
            return super().free_bytes()
        if self._mesh is not None:  # its one device is virtual
            return None
        memory = xm.get_memory_info(self.device)
        return memory["bytes_limit"] - memory["bytes_used"]

    def compilations(self) -> int:
        return (metrics.metric_data("CompileTime") or [0])[0]

    def fallbacks(self) -> list[str]:
        names = {name for name in metrics.counter_names() if name.startswith("aten::")}
        return sorted(names - {"aten::_local_scalar_dense"} if self._native else names)  # rendezvous reads its sizes

    def debug_report(self) -> str:
        return metrics.metrics_report()


# Tensor parallelism: attention and MLP widen by rows and narrow again by columns.
_SPLIT_AXIS = {
    **{f"{layer}.weight": 0 for layer in ("attn.qkv", "attn.q", "attn.k", "attn.v", "mlp.fc1")},
    **{f"{layer}.weight": 1 for layer in ("attn.proj", "mlp.fc2")},
}


def _partition(name: str, shape: Sequence[int], mesh_shape: Sequence[int], fsdp: bool) -> tuple[str | None, ...]:
    """For each axis of the weight, the axis of SPMD's mesh that it is split over: "data", "model" or None."""
    data, tensor_parallel = mesh_shape
    axes: list[str | None] = [None] * len(shape)
    name = name.replace(FROZEN, ".weight")
    axis = next((axis for suffix, axis in _SPLIT_AXIS.items() if name.endswith(suffix)), None)
    if tensor_parallel > 1 and axis is not None:
        axes[axis] = "model"
    free = [i for i, size in enumerate(shape) if axes[i] is None and size % data == 0]
    if fsdp and len(shape) > 1 and free:
        axes[free[0]] = "data"
    return tuple(axes)
