"""A process's place among the tensor-parallel ranks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, kw_only=True)
class Mapping:
    rank: int = 0
    size: int = 1
    group: "ProcessGroup | None" = None  # for torch.distributed's collectives; None without ranks


ONE_RANK = Mapping()
