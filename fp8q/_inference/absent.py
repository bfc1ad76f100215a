"""The stand-in for a parameter that is not loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class Absent(torch.Tensor):
    """A tensor with no data, but with the parameter's shape, dtype and device, which models read at any time.

    Some models compute with a parameter outside its module, such as a head with the embedding's weight. Any operation
    therefore calls `load` and uses the result. Indexing a stack with one number calls `load_expert`, if that is given.
    """

    load: Callable[[], torch.Tensor]
    load_expert: Callable[[int], torch.Tensor] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(
        cls,
        meta: torch.Tensor,
        device: torch.device,
        load: Callable[[], torch.Tensor],
        load_expert: Callable[[int], torch.Tensor] | None = None,
    ) -> "Absent":
        absent = torch.Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=device)
        absent.load, absent.load_expert = load, load_expert
        return absent

    def __getitem__(self, index: Any) -> torch.Tensor:
        single = isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)
        return self.load_expert(int(index)) if single and self.load_expert else self.load()[index]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # as `state_dict` and `.data` do
            return cls.like(args[0], args[0].device, args[0].load, args[0].load_expert)
        args, kwargs = tree_map_only(cls, lambda absent: absent.load(), (args, kwargs or {}))
        return func(*args, **kwargs)
