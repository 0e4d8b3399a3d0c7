"""The log likelihood of very many rows: read from the design where it lies, on all threads."""

from typing import Any

import numpy as np

from marglik.models.row_likelihood import BLOCK_ROWS, CompiledRows, Likelihood, log_likelihood
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import jit
from marglik.numerics.tall import Tall
from marglik.numerics.threads import shared, spans

# A thread's turn is a shard. There are at most this many, and none has fewer blocks than this.
_MOST_SHARDS, _LEAST_BLOCKS = 512, 32
_BLOCKS_AT_ONCE = 4


@jit
def _add_shard(
    loops: CompiledRows,
    columns: Floats,
    offset: Floats,
    rows: tuple[Integers, Floats, Floats, Floats],
    parameters: Floats,
    values: Floats,
    slopes: Floats,
) -> None:
    """Lay out a few blocks of ``rows`` at a time, and pass them to ``log_likelihood``."""
    source, y, trials, weights = rows
    design = np.empty((_BLOCKS_AT_ONCE, len(columns) + 1, BLOCK_ROWS))
    outcomes = np.empty((_BLOCKS_AT_ONCE, 3, BLOCK_ROWS))
    data = CompiledRows(design, outcomes, *loops[2:])
    for start in range(0, len(y), _BLOCKS_AT_ONCE * BLOCK_ROWS):
        for block in range(_BLOCKS_AT_ONCE):
            first = start + block * BLOCK_ROWS
            is_run = first + BLOCK_ROWS <= len(y)
            for i in range(BLOCK_ROWS):
                # Padding repeats the last row, with no weight.
                row = min(first + i, len(y) - 1)
                outcomes[block, 0, i], outcomes[block, 1, i] = y[row], trials[row]
                outcomes[block, 2, i] = weights[row] if row == first + i else 0.0
                design[block, -1, i] = offset[source[row]]
                is_run = is_run and source[row] == source[first] + i
            for j in range(len(columns)):
                column, out = columns[j], design[block, j]
                if is_run:
                    run = column[source[first] :]
                    for i in range(BLOCK_ROWS):
                        out[i] = run[i]
                else:
                    for i in range(BLOCK_ROWS):
                        out[i] = column[source[min(first + i, len(y) - 1)]]
        log_likelihood(data, parameters, values, slopes)


def add_log_likelihood(
    likelihood: Likelihood, parameters: Floats, values: Floats, slopes: Floats
) -> None:
    """As ``log_likelihood``. Shards are summed in order, whichever threads took them."""
    matrix, coefs, rows = likelihood.matrix, likelihood.coefs, likelihood.rows
    whole = matrix if isinstance(matrix, Tall) else Tall(matrix, np.eye(coefs))
    columns = np.ascontiguousarray(whole.stored.T)
    points = np.hstack([parameters[:, :coefs] @ whole.transform.T, parameters[:, coefs:]])
    once = likelihood.compiled._replace(coefs=len(columns))
    loops = once._replace(shapes=np.zeros((3, 0)), constant=0.0)

    def shard(span: slice | None) -> tuple[Floats, Floats]:
        own = np.zeros(len(points)), np.zeros((len(slopes), points.shape[1]))
        if span is None:  # The terms that are free of eta.
            log_likelihood(once, points, *own)
        else:
            part: Any = tuple(np.ascontiguousarray(array[span]) for array in rows)
            _add_shard(loops, columns, likelihood.offset, part, points, *own)
        return own

    step = BLOCK_ROWS * _BLOCKS_AT_ONCE
    size = max(BLOCK_ROWS * _LEAST_BLOCKS, step * -(-len(rows.y) // (step * _MOST_SHARDS)))
    sums, gradients = zip(*shared(shard, [None, *spans(len(rows.y), size)]), strict=True)
    values += np.sum(sums, axis=0)
    gradient = np.sum(gradients, axis=0)
    slopes[:, :coefs] += gradient[:, : len(columns)] @ whole.transform
    slopes[:, coefs:] += gradient[:, len(columns) :]
