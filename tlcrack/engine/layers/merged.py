"""A merged weight, which is worked out when it is read. An edit to such a copy would be lost, and so raises."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tlcrack.core.errors import TlcrackError

_IN_PLACE = {f"__{name}__" for name in ("setitem", "set", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")}


class Unread(Tensor):
    """Its values are worked out only if they are used. A bridge asks for its type on every pass."""

    layer: Any
    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: Any) -> Unread:
        unread = Tensor._make_wrapper_subclass(cls, layer.shape, dtype=layer.like.dtype, device=layer.like.device)
        # TransformerLens replaces a weight, when it folds norms into it, only if it is a parameter.
        unread._is_param = True  # type: ignore[attr-defined]
        unread.layer = layer
        unread.read = partial(layer.merged, layer.strength)
        return unread

    @property
    def data(self) -> Tensor:
        return self._guarded(self.read())

    @data.setter
    def data(self, value: Tensor) -> None:
        self.layer.weight = value

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise TlcrackError("the adapter is held apart from this weight, which has no gradient: load with merged=True")

    def __setitem__(self, index: Any, value: Any) -> None:
        self.data[index] = value

    def tolist(self) -> Any:
        return self.data.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.data.numpy(force=force)

    def _guarded(self, view: Tensor) -> Tensor:
        return view if self.layer.holds(view) else view.as_subclass(_ReadOnly)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if function._schema.is_mutable and isinstance(first, cls):
            _refuse()
        args, options = tree_map_only(cls, lambda unread: unread.read(), (args, options or {}))
        result = function(*args, **options)
        return tree_map_only(Tensor, first._guarded, result) if function.is_view else result


class _ReadOnly(Tensor):
    """A copy of a weight, or a view of one. What is computed from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        is_own = bool(args) and isinstance(args[0], cls)
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if (is_own and is_in_place) or isinstance(kwargs.get("out"), cls):
            _refuse()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            if not is_own:
                return result
            if name == "numpy":
                result.flags.writeable = False
            memory = args[0].untyped_storage().data_ptr()

            def guarded(tensor: Tensor) -> Tensor:
                return tensor.as_subclass(cls) if tensor.untyped_storage().data_ptr() == memory else tensor

            return tree_map_only(Tensor, guarded, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _refuse() -> NoReturn:
    raise TlcrackError(
        "this weight is merged when it is read, and cannot be edited in place: "
        "load with merged=True, assign layer.weight, or use a hook"
    )
