"""What a benchmark runs."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class BenchOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    prompts: Path | None = None
    context: int | None = Field(default=None, ge=1)
    sample: int | None = Field(default=None, ge=1)
    concurrency: list[Annotated[int, Field(ge=1)]] = Field(default=[1], min_length=1)
    max_tokens: int = Field(default=128, ge=2)
    temperature: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    seed: int = Field(default=0, ge=0, lt=2**31)
    raw: bool = False
    transformers: bool = False
    acceptance_rate: float | None = Field(default=None, ge=0, le=1)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.prompts is not None and self.context is not None:
            raise ValueError("give either --prompts or --context")
        if self.transformers and 1 not in self.concurrency:
            raise ValueError("--transformers runs at concurrency 1 only")
        return self
