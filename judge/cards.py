"""Datasheet figures of the cards we know."""

from typing import Literal

from pydantic import BaseModel


class Card(BaseModel):
    name: str
    target: str
    vendor: Literal["amd", "nvidia"]
    units: int
    """Compute units or streaming multiprocessors."""
    shared_bytes: int
    """The most LDS or shared memory that one program may use."""
    cache_bytes: int
    """The last-level cache."""
    bytes_per_s: float | None
    """None, like the rates below, for a card that is present but not in the table."""
    matrix_flops: float | None
    """Dense fp16."""
    vector_flops: float | None
    """Plain fp32."""


class Ceilings(BaseModel):
    """What a card really reaches: measured on it, or an estimate from the datasheet."""

    bytes_per_s: float
    matrix_flops: float
    vector_flops: float
    measured: bool
