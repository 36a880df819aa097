"""A stand-in for an accelerator, on which every wait and every copy to the host can be seen."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


class Remote(torch.Tensor):
    """Holds real values, and claims to be on another device, so that every read can be seen."""

    @staticmethod
    def __new__(cls, held):
        made = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="meta"
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside Accelerator")


class Accelerator(TorchDispatchMode):
    """Plays a device on "meta", and lists its operations, the host's waits and the downloads."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits, self.downloads = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        remote = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
        stays = bool(remote)
        if kwargs.get("device") is not None:
            stays, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        if name == "copy_":
            stays = isinstance(args[0], Remote)
        if (remote or stays) and not func.is_view and "empty" not in name:
            self.operations.append(name)
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in remote[1:])
        if remote and (
            masks or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select")
        ):
            self.waits.append(name)
        if remote and not stays and name in ("copy_", "_to_copy"):
            self.downloads.append(remote[-1].numel())
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.waits.append(name)
        held = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        result = func(*held[0], **held[1])
        if name.endswith("_"):
            return args[0]
        if not stays:
            return result
        return tree_map_only(torch.Tensor, Remote, result)

    def kernel(self, function, launches):
        """A backend's function, counted as the launches that a GPU backend makes for it."""

        def held(argument):
            if hasattr(argument, "__dict__"):
                argument = copy.copy(argument)
                argument.__dict__ = held(argument.__dict__)
            return tree_map_only(Remote, lambda t: t.held, argument)

        def launch(*arguments):
            self.operations += [function.__name__] * launches
            with _disable_current_modes():
                return tree_map_only(torch.Tensor, Remote, function(*map(held, arguments)))

        return launch
