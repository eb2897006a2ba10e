"""Exact nearest neighbours at the speed of float32 matrix products, without a full distance matrix."""

import numpy as np

_BLOCK = 1024  # traces per product; with _QUERIES, small enough to stay in cache
_QUERIES = 512
_PAIR_VALUES = 1 << 22


class Neighbors:
    """Traces grouped by class.

    A float32 product ranks them, with a known bound on its rounding error. The few that this bound cannot
    rule out are then measured in float64. Ties go to the lower index.
    """

    def __init__(self, traces: np.ndarray, classes: np.ndarray) -> None:
        order = np.argsort(classes, kind="stable")
        self.traces, classes = np.take(traces, order, axis=0), classes[order]
        # Centring keeps the norms small, and with them the error; any point near the data will do.
        self._centre = self.traces[:: max(1, len(traces) // 256)].mean(axis=0)
        extent = float(max(self.traces.max(), -self.traces.min()))
        self._unit = 1.0 if 1e-6 < extent < 1e6 else extent or 1.0
        cuts = np.flatnonzero(np.diff(classes)) + 1
        self._blocks = [
            (start, min(start + _BLOCK, end))
            for first, end in zip([0, *cuts], [*cuts, len(classes)], strict=True)
            for start in range(first, end, _BLOCK)
        ]
        self._block_class = classes[[start for start, _ in self._blocks]]
        self._table = np.empty((len(traces), traces.shape[1] + 1), "float32")
        for start, end in self._blocks:
            moved = self._moved(self.traces[start:end])
            self._table[start:end, :-1] = moved
            self._table[start:end, -1] = np.einsum("ij,ij->i", moved, moved)
        self._reach = np.sqrt([self._table[start:end, -1].max() for start, end in self._blocks])

    def nearest(self, queries: np.ndarray, classes: np.ndarray, same: bool) -> tuple[np.ndarray, np.ndarray]:
        """The row of `traces` nearest to each query, in its own class or in the others, and the distance."""
        found = [
            self._search(queries[at : at + _QUERIES], classes[at : at + _QUERIES], same)
            for at in range(0, len(queries), _QUERIES)
        ]
        return np.concatenate([rows for rows, _ in found]), np.concatenate([gaps for _, gaps in found])

    def _moved(self, points: np.ndarray) -> np.ndarray:
        moved = points - self._centre
        return moved if self._unit == 1 else moved / self._unit

    def _search(self, queries: np.ndarray, classes: np.ndarray, same: bool) -> tuple[np.ndarray, np.ndarray]:
        moved = self._moved(queries.astype("float64"))
        norms = np.linalg.norm(moved, axis=1)
        # Row by row, probes @ table.T is the squared distance less a constant, over a positive factor.
        factor = np.maximum(norms, 1)[:, None]
        probes = (np.column_stack([-2 * moved, np.ones(len(moved))]) / factor).astype("float32")
        error = (probes.shape[1] + 8) * 2.0**-23 * self._reach * (2 * norms[:, None] + self._reach) / factor
        allowed = (classes[:, None] == self._block_class) == same
        least = np.full(allowed.shape, np.inf)
        for block, (start, end) in enumerate(self._blocks):
            asking = np.flatnonzero(allowed[:, block])
            if len(asking):
                least[asking, block] = (self._table[start:end] @ probes[asking].T).min(axis=0)
        limit = (least + error).min(axis=1)[:, None] + error
        hopeful = allowed & (least <= limit)

        best, squares = np.zeros(len(queries), "int64"), np.full(len(queries), np.inf)
        for block in np.flatnonzero(hopeful.any(axis=0)).tolist():
            start, end = self._blocks[block]
            asking = np.flatnonzero(hopeful[:, block])
            close = probes[asking] @ self._table[start:end].T <= limit[asking, block, None]
            who, rows = np.divmod(np.flatnonzero(close), end - start)
            step = max(1, _PAIR_VALUES // probes.shape[1])
            for at in range(0, len(who), step):
                self._settle(queries, asking[who[at : at + step]], start + rows[at : at + step], best, squares)
        return best, np.sqrt(squares)

    def _settle(
        self, queries: np.ndarray, who: np.ndarray, rows: np.ndarray, best: np.ndarray, squares: np.ndarray
    ) -> None:
        """Measure the pairs exactly and keep improvements. Rows come in rising order for each query."""
        gaps = queries[who].astype("float64") - self.traces[rows]
        exact = np.einsum("ij,ij->i", gaps, gaps)
        order = np.lexsort((exact, who))
        first = order[np.flatnonzero(np.diff(who[order], prepend=-1))]
        better = first[exact[first] < squares[who[first]]]
        best[who[better]], squares[who[better]] = rows[better], exact[better]
