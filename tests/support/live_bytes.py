"""What `torch.cuda.memory_allocated` tells of a GPU, for the CPU."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """The bytes of the tensors that torch's operators have made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if torch.is_tensor(x)}
        result = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage.data_ptr() not in given and func is not torch.ops.aten.set_.source_Storage:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, num_bytes):
        self.now += num_bytes
        self.peak = max(self.peak, self.now)
