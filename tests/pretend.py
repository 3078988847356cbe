"""A GPU for a machine that has none. All numbers stay on the CPU, and a storage remembers where it is said to be.

As with CUDA, a call raises if it mixes the two places, and each wait for the device is counted.
"""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
HOST = torch.device("cpu")
WAITS = {"item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "grad", "backward", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor):
    """A merged weight is where its layer is. A packed one is only ever on the host."""
    return None if tensor.is_mkldnn else getattr(getattr(tensor, "layer", None), "like", tensor).untyped_storage()


class Gpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakValueDictionary()
        self.waits = 0
        self.made = []
        """The shape and type of each tensor that was converted on the device."""

    @property
    def allocated(self):
        return sum(storage.nbytes() for storage in self.storages.values())

    def holds(self, tensor):
        return id(storage_of(tensor)) in self.storages

    def place(self, result):
        self.storages.update((id(storage_of(tensor)), storage_of(tensor)) for tensor in tensors_in(result))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and self.holds(args[0]):
            said = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return said[attribute] if attribute in said else self.place(function(*args))
        if name in ("__get__", "__set__", "_parse_to", "device"):
            return function(*args, **options)
        if name in ("to", "cpu", "cuda"):
            return self.move(args[0], *({"cpu": [HOST], "cuda": [DEVICE]}.get(name) or args[1:]), **options)
        if options.get("device") is not None:
            is_there = torch.device(options["device"]).type == "cuda"
            result = function(*args, **options | ({"device": HOST} if is_there else {}))
            return self.place(result.clone()) if is_there else result
        is_there = self.check(name, args, options)
        result = function(*args, **options)
        return self.place(result) if is_there else result

    def move(self, tensor, *args, copy=False, non_blocking=False, **options):
        device = DEVICE if self.holds(tensor) else tensor.device
        dtype = tensor.dtype
        for given in (*args, *options.values()):
            if isinstance(given, torch.Tensor):
                device, dtype = DEVICE if self.holds(given) else given.device, given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device):
                device = torch.device(given)
        is_there = device.type == "cuda"
        self.waits += self.holds(tensor) and not is_there
        self.made += [(tuple(tensor.shape), dtype)] * (is_there and dtype != tensor.dtype)
        if not is_there:
            return tensor.to(device, dtype, copy=copy or self.holds(tensor))
        return self.place(tensor.to(dtype, copy=copy or not self.holds(tensor)))

    def check(self, name, args, options):
        """Whether the call runs on the device."""
        given = tensors_in(args, options)
        if not any(map(self.holds, given)):
            return False
        self.waits += name in WAITS
        if name in ("numpy", "__array__") or options.get("generator") is not None:
            raise TypeError(f"{name} needs a tensor on the host")
        if name in INDEXING:
            if not self.holds(args[0]) and any(map(self.holds, tensors_in(args[1]))):
                raise RuntimeError("an index on the device, into a tensor on the host")
            given = [args[0], *tensors_in(args[2:])] if tensors_in(args[1]) else given[:1]
        if name not in MAY_MIX and len({self.holds(tensor) for tensor in given if tensor.ndim}) > 1:
            raise RuntimeError(f"{name} got tensors on the device and on the host")
        return self.holds(args[0]) if name in (INDEXING | MAY_MIX) - {"grad"} else True


@contextmanager
def gpu(size=2**36, cached=0):
    """`cached` is what torch has freed and keeps, which the driver counts as taken."""
    mode = Gpu()
    wrapper = torch.Tensor._make_wrapper_subclass
    stand_ins = {
        "torch.Tensor._make_wrapper_subclass": lambda *args, **options: wrapper(*args, **options | {"device": HOST}),
        "torch.cuda.mem_get_info": lambda device: (size - cached - mode.allocated, size),
        "torch.cuda.memory_allocated": lambda device: mode.allocated,
        "torch.cuda.memory_reserved": lambda device: mode.allocated + cached,
        "torch.cuda.is_bf16_supported": lambda including_emulation: True,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        yield stack.enter_context(mode)
