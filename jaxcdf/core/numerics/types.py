"""Shape annotations, and the base class of the package's pytrees."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeAlias, dataclass_transform

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

Numbers: TypeAlias = jax.typing.ArrayLike | Sequence["Numbers"]  # unvalidated user input
AnyArray: TypeAlias = Array | np.ndarray
Scalar: TypeAlias = AnyArray | float

RowValues: TypeAlias = Float[Array, " rows"]
RowIndices: TypeAlias = Int[Array, " rows"]
RowMask: TypeAlias = Bool[Array, " rows"]
Point: TypeAlias = Float[Array, " columns"]
Points: TypeAlias = Float[AnyArray, "points columns"]
Matrix: TypeAlias = Float[Array, "terms terms"]


def is_custom(instance: object) -> bool:
    """Return whether its class is defined outside this package."""
    return not type(instance).__module__.startswith("jaxcdf.")


def static_field(**options: Any) -> Any:
    """Declare a field that is part of the pytree structure instead of a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(field_specifiers=(static_field, dataclasses.field))
class PyTreeDataclass:
    """Each subclass is a frozen dataclass, registered with `jax.tree_util.register_dataclass`."""

    def __init_subclass__(cls) -> None:
        # JAX treats the structures of two dataclasses with the same fields as equal, so `jit` would
        # reuse one's trace for the other. A static field that holds the class prevents that.
        cls.__annotations__ = cls.__annotations__ | {"_class": type}
        setattr(cls, "_class", static_field(default=cls, kw_only=True, repr=False))  # noqa: B010
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    @property
    def runs_custom_code(self) -> bool:
        return is_custom(self)
