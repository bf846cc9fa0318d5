"""Tells which layer was running when an autograd node was made."""

from array import array
from bisect import bisect_right

from ...support.torch_internals import next_node_number
from ..naming.layers import LayerId

_MOST_CHANGES = 50_000


class NodeMakers:
    """For one thread, in which torch numbers the nodes in the order that it makes them. None is no layer."""

    def __init__(self) -> None:
        self._firsts = array("Q", [0])  # The number of the first node that each layer below could have made.
        self._layers: list[LayerId | None] = [None]

    def running(self, layer: LayerId | None) -> None:
        """The nodes that are made from now on are this layer's."""
        number = next_node_number()
        if number == self._firsts[-1]:
            self._layers[-1] = layer
            return
        self._firsts.append(number)
        self._layers.append(layer)
        if len(self._layers) > 2 * _MOST_CHANGES:
            del self._firsts[:_MOST_CHANGES], self._layers[:_MOST_CHANGES]

    def remembers(self, number: int) -> bool:
        return number >= self._firsts[0]

    def maker_of(self, number: int) -> LayerId | None:
        """For a number that it ``remembers``."""
        return self._layers[bisect_right(self._firsts, number) - 1]
