"""The settings of a training run."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class TrainingOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str
    model: str
    out: Path
    prompts: Path | None = None
    minutes: float = Field(default=10, gt=0, allow_inf_nan=False)
    draft_vocab_size: int | None = Field(default=None, ge=2)
    max_length: int = Field(default=2048, ge=16)
    learning_rate: float = Field(default=2e-3, gt=0, allow_inf_nan=False)
    seed: int = Field(default=0, ge=0, lt=2**31)
    trust_remote_code: bool = False
