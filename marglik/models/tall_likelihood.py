"""The log likelihood of very many rows: read from the design where it lies, on all threads."""

import numpy as np

from marglik.models.row_likelihood import BLOCK_ROWS, CompiledRows, Likelihood, log_likelihood
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import jit
from marglik.numerics.scattered import copy_rows, floats_at
from marglik.numerics.threads import shared, spans

# A thread's turn is a shard. There are at most this many, and none has fewer blocks than this.
_MOST_SHARDS, _LEAST_BLOCKS = 512, 64
_BLOCKS_AT_ONCE = 4


@jit
def _add_shard(
    loops: CompiledRows,
    columns: Integers,
    outcomes: Integers,
    source: Integers,
    span: tuple[int, int],
    parameters: Floats,
    values: Floats,
    slopes: Floats,
) -> None:
    """Lay out a few blocks of rows at a time, and pass them to ``log_likelihood``.

    ``columns`` and ``outcomes`` are addresses. ``source`` is empty if row i is data row i.
    """
    design = np.empty((_BLOCKS_AT_ONCE, len(columns), BLOCK_ROWS))
    responses, end = np.empty((_BLOCKS_AT_ONCE, 3, BLOCK_ROWS)), span[1]
    data = CompiledRows(design, responses, *loops[2:])
    for start in range(span[0], end, _BLOCKS_AT_ONCE * BLOCK_ROWS):
        for block in range(_BLOCKS_AT_ONCE):
            first = start + block * BLOCK_ROWS
            if first + BLOCK_ROWS <= end and not len(source):
                copy_rows(columns, first, design[block])
                copy_rows(outcomes, first, responses[block])
                continue
            for i in range(BLOCK_ROWS):
                # Padding repeats the last row, with no weight.
                row = min(first + i, end - 1)
                at = source[row] if len(source) else row
                for j in range(len(columns)):
                    design[block, j, i] = floats_at(columns[j])[at]
                for j in range(3):
                    responses[block, j, i] = floats_at(outcomes[j])[row]
                responses[block, 2, i] *= row == first + i
        log_likelihood(data, parameters, values, slopes)


def add_log_likelihood(
    likelihood: Likelihood, parameters: Floats, values: Floats, slopes: Floats
) -> None:
    """As ``log_likelihood``. Shards are summed in order, whichever threads took them."""
    coefs, rows = likelihood.coefs, likelihood.rows
    transform, columns, outcomes, source = likelihood.in_place
    points = np.hstack([parameters[:, :coefs] @ transform.T, parameters[:, coefs:]])
    once = likelihood.compiled._replace(coefs=len(transform))
    loops = once._replace(shapes=np.zeros((3, 0)), constant=0.0)

    def shard(span: slice | None) -> tuple[Floats, Floats]:
        own = np.zeros(len(points)), np.zeros((len(slopes), points.shape[1]))
        if span is None:  # The terms that are free of eta.
            log_likelihood(once, points, *own)
        else:
            ends = span.start, span.stop
            _add_shard(loops, columns.addresses, outcomes.addresses, source, ends, points, *own)
        return own

    step = BLOCK_ROWS * _BLOCKS_AT_ONCE
    size = max(BLOCK_ROWS * _LEAST_BLOCKS, step * -(-len(rows.y) // (step * _MOST_SHARDS)))
    sums, gradients = zip(*shared(shard, [None, *spans(len(rows.y), size)]), strict=True)
    values += np.sum(sums, axis=0)
    gradient = np.sum(gradients, axis=0)
    slopes[:, :coefs] += gradient[:, : len(transform)] @ transform
    slopes[:, coefs:] += gradient[:, len(transform) :]
