"""Which axes of a weight SPMD splits, over a mesh whose axes are "data" and "model"."""

from collections.abc import Sequence

# Tensor parallelism: attention and MLP widen by rows and narrow again by columns.
_SPLIT_AXIS = {
    **{f"{layer}.weight": 0 for layer in ("attn.qkv", "attn.q", "attn.k", "attn.v", "mlp.fc1")},
    **{f"{layer}.weight": 1 for layer in ("attn.proj", "mlp.fc2")},
}


def partition(name: str, shape: Sequence[int], mesh_shape: Sequence[int], fsdp: bool) -> tuple[str | None, ...]:
    """For each axis of the weight, the mesh's axis that it is split over, or None."""
    data, tensor_parallel = mesh_shape
    axes: list[str | None] = [None] * len(shape)
    axis = next((axis for suffix, axis in _SPLIT_AXIS.items() if name.endswith(suffix)), None)
    if tensor_parallel > 1 and axis is not None:
        axes[axis] = "model"
    free = [i for i, size in enumerate(shape) if axes[i] is None and size % data == 0]
    if fsdp and len(shape) > 1 and free:
        axes[free[0]] = "data"
    return tuple(axes)
