"""Named tensors from a checkpoint's files, or random ones for benchmarks."""

import functools
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specframe.errors import SpecframeError, first_line
from specframe.model_loader.shards import Axis, take_shards, whole_shape

_RANDOM_STD = 0.02
# From the names in a multimodal checkpoint to those that its text model has when saved alone.
_TEXT_MODEL_RENAMES = {
    r"^(?:model\.)?(?:language|text)_model\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language|text)_model\.(?!lm_head\.)(?:model\.)?": "model.",
}


class Weights:
    """The tensors in a checkpoint's files. Each is read when it is asked for."""

    def __init__(self, model: str, files: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.renames: dict[str, str] = {}  # the patterns that were applied to the stored names
        self.model = model
        self._getters: dict[str, Callable[[], torch.Tensor]] = {}
        for path in files:
            try:
                self._open(path)
            except pickle.UnpicklingError:
                raise SpecframeError(f"{path} is damaged, or holds more than tensors") from None
            except (SafetensorError, OSError, RuntimeError, EOFError) as error:
                cause = first_line(error)
                raise SpecframeError(f"{path} is damaged or incomplete: {cause}") from None
        self.unread = set(self.shapes)  # names that nothing has asked for yet

    def read(
        self, name: str, shape: Sequence[Axis], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A copy of the tensor `name`, or of its shards. It must exist and have `shape`."""
        tensor = self.take(name, whole_shape(shape))
        if tensor.is_floating_point() and tensor.element_size() == 1:
            raise SpecframeError(
                f"{name} of {self.model} has dtype {tensor.dtype}, which is supported only for "
                "the `weight` of one linear layer, beside its scale"
            )
        tensor = take_shards(tensor, shape)
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def take(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """`mapped`, for a tensor that must exist and have `shape`. It then counts as read."""
        if name not in self.shapes:
            raise SpecframeError(f"{self.model} lacks the tensor {name}")
        if self.shapes[name] != tuple(shape):
            raise SpecframeError(
                f"{name} of {self.model} has shape {list(self.shapes[name])}, "
                f"and the config calls for {list(shape)}"
            )
        self.unread.discard(name)
        return self.mapped(name)

    def mapped(self, name: str) -> torch.Tensor:
        """The tensor in its stored dtype. Keep a copy only, since it changes with its file."""
        return self._getters[name]()

    def _open(self, path: Path) -> None:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                shape = file.get_slice(name).get_shape()
                self._add(name, shape, functools.partial(file.get_tensor, name))
            return
        # `weights_only` keeps a pickle from running code. A file is often opened for its shapes
        # alone, so it is mapped, unless it has torch's old format, which cannot be.
        can_map = zipfile.is_zipfile(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise SpecframeError(f"{path} must hold a dict of tensors")
        for name, tensor in tensors.items():
            self._add(name, tensor.shape, tensor.detach)

    def _add(self, name: str, shape: Sequence[int], getter: Callable[[], torch.Tensor]) -> None:
        for pattern, replacement in _TEXT_MODEL_RENAMES.items():
            if re.match(pattern, name):
                name = re.sub(pattern, replacement, name)
                self.renames[pattern] = replacement
        self.shapes[name] = tuple(shape)
        self._getters[name] = getter


class RandomWeights(Weights):
    """Makes up any tensor that is read. The same name gives the same values on one device."""

    def __init__(self, *, has_experts: bool) -> None:
        super().__init__("random weights", [])
        # Random attention averages its context, so after a few layers all rows are alike and would
        # choose the same experts. An embedding that outweighs the layers keeps them apart.
        self._embedding_std = 16.0 if has_experts else _RANDOM_STD

    def read(
        self, name: str, shape: Sequence[Axis], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.zeros(whole_shape(shape), dtype=dtype, device=device)
        if dtype.is_floating_point:
            std = self._embedding_std if name.endswith("embed_tokens.weight") else _RANDOM_STD
            whole.normal_(1.0 if "norm" in name else 0.0, std, generator=generator)
        part = take_shards(whole, shape)
        if part.shape == whole.shape:
            return whole
        return part.clone(memory_format=torch.contiguous_format)  # a view would keep all of it
