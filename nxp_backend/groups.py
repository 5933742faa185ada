"""Disjoint sets."""

from typing import Generic, TypeVar

Item = TypeVar("Item")


class Groups(Generic[Item]):
    """Every item starts in a group of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def leader(self, item: Item) -> Item:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def join(self, item: Item, other: Item) -> None:
        """The leader of `other` leads both."""
        self._parents[self.leader(item)] = self.leader(other)
