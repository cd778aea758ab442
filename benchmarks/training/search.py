"""A search on a grid without edges, which gives every optimizer the same number of trials.

A point is a tuple of whole numbers, one for each setting, and the rate comes first. `losses` maps
the points tried so far to their losses.
"""

import itertools


def best(losses):
    return min(losses, key=losses.get)


def _beside(point, axis, side):
    return tuple(value + side * (i == axis) for i, value in enumerate(point))


def open_sides(losses):
    """The neighbours that must still be tried before the best point is known to lie inside.

    Both neighbouring rates must be tried with the best point's other settings. For each other
    setting, a lower and a higher value must be among the trials.
    """
    point = best(losses)
    for axis, side in itertools.product(range(len(point)), (1, -1)):
        neighbour = _beside(point, axis, side)
        passed = axis > 0 and any(tried[axis] == neighbour[axis] for tried in losses)
        if neighbour not in losses and not passed:
            yield neighbour


def next_point(losses, dimensions):
    """An open side, or else the point nearest to the best whose neighbours did best."""
    if not losses:
        return (0,) * dimensions
    if point := next(open_sides(losses), None):
        return point
    centre = best(losses)

    def order(point):
        beside = (_beside(point, *way) for way in itertools.product(range(dimensions), (1, -1)))
        known = [losses[neighbour] for neighbour in beside if neighbour in losses]
        distance = sum(abs(a - b) for a, b in zip(point, centre, strict=True))
        return distance, max(known, default=float("inf"))

    around = itertools.product(*(range(value - 2, value + 3) for value in centre))
    return min((point for point in around if point not in losses), key=order)
