"""The assignment of layers to processes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fwdfwd.nn.networks import Network, ReadoutNetwork


class _Partition(NamedTuple):
    """Consecutive `spans` of layers, and their total costs in descending order."""

    sorted_costs: list[int]
    spans: list[range]

    def append_span(self, span: range, cost: int) -> "_Partition":
        return _Partition(sorted([*self.sorted_costs, cost], reverse=True), [*self.spans, span])


def estimate_layer_costs(network: Network) -> list[int]:
    """Return each layer's multiplications for one row. The last layer's include the readout's."""
    costs = [layer.multiply_count for layer in network.layers]
    if isinstance(network, ReadoutNetwork):
        costs[-1] += network.readout.weight.numel()
    return costs


def partition_layers(costs: Sequence[int], span_count: int) -> list[range]:
    """Divide layers into consecutive spans, so as to minimise the largest total cost.

    Args:
        costs: One for each layer.
        span_count: The number of spans, from 1 to the number of layers. No span is empty.
    """
    prefix_sums = [0, *accumulate(costs)]
    stops = range(1, len(costs) + 1)
    # `best[stop]` is the best partition of the first `stop` layers. Each pass adds one span.
    best = {stop: _Partition([prefix_sums[stop]], [range(stop)]) for stop in stops}
    for previous_span_count in range(1, span_count):
        previous_best = best
        best = {}
        for stop in stops[previous_span_count:]:
            candidates = (
                partition.append_span(range(start, stop), prefix_sums[stop] - prefix_sums[start])
                for start, partition in previous_best.items()
                if start < stop
            )
            best[stop] = min(candidates, key=lambda partition: partition.sorted_costs)
    return best[len(costs)].spans
