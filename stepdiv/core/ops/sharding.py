"""DTensors, as FSDP and tensor parallelism make them. A head is gathered, and the rest refused."""

from typing import Any

from torch import Tensor


def _is_dtensor(value: object) -> bool:
    # Importing the class would take longer than importing stepdiv.
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def refuse_dtensor(value: object, name: str) -> None:
    """Only the caller knows whether each rank wants its own rows or all of them."""
    if _is_dtensor(value):
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor; pass {name}.full_tensor() to gather "
            f"it, or {name}.to_local() for this rank's rows if the last dimension is whole"
        )


def gathered(parameter: Any) -> Any:
    """
    A head's weight or bias, whole on every rank. Its gradient is the mean of the ranks'.

    That is FSDP's rule where each rank has its own batch, and changes nothing where all have the
    same. By default `full_tensor` would keep, for each shard, its own rank's gradient alone.
    """
    if not _is_dtensor(parameter):
        return parameter
    from torch.distributed.tensor import Partial

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)
