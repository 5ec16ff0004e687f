"""A property that is worked out once."""

from __future__ import annotations

from functools import cached_property  # noqa: TID251
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class on_first_use(cached_property[T]):
    """A `cached_property` without the lock that it has before Python 3.12.

    All objects of a class share that lock, so a child that is forked while another thread holds it hangs.
    """

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))
