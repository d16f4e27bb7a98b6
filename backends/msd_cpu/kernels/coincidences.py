"""The matrix product of two layers of binary spikes, as AND and population count."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import WORD, Tensor, Tile, at, deposit, first_lanes, locate, steps_of, table
from msd_cpu.native import Pointer, inlined, kernel, machine, vec


class Operand(NamedTuple):
    """Floats, and int64 tables of distances into them. A *line* is a row on the left, and a column on the right."""

    values: Tensor
    matrices: int
    lines: int
    terms: int
    terms_adjoin: int  # if not, the lines do
    words: Tensor  # room for a tile's bits: a row for each word of terms, and in it an int32 for each line


class CoincidenceArguments(NamedTuple):
    left: Operand
    right: Operand
    terms: int
    target: Tensor  # as in `products.py`


@inlined
def _pack_adjoining_terms(operand: Operand, matrix: int, first: int, end: int, terms: int, words: Tensor) -> None:
    for line in range(first, end):
        start = matrix + table(operand.lines)[line] + table(operand.terms)[0]
        for term in range(0, terms, WORD):
            values = vec.load_where(first_lanes(terms - term), start + 4 * term, np.float32)
            machine.pointer(at(words, 0, term // WORD, line - first), np.uint32)[0] = vec.to_word(values != 0)


@inlined
def _pack_adjoining_lines(operand: Operand, matrix: int, first: int, end: int, terms: int, words: Tensor) -> None:
    for line in range(first, end, WORD):
        start, inside = matrix + table(operand.lines)[line], first_lanes(end - line)
        for first_term in range(0, terms, WORD):
            packed = vec.zeros(np.int32, WORD)
            for term in range(first_term, min(first_term + WORD, terms)):
                values = vec.load_where(inside, start + table(operand.terms)[term], np.float32)
                packed = vec.where(values != 0, packed + (1 << (term - first_term)), packed)
            vec.store(at(words, 0, first_term // WORD, line - first), packed)


@inlined
def _pack(operand: Operand, tile: Tile, step: int, index: int, first: int, end: int, terms: int) -> Tensor:
    matrix = at(locate(operand.values, tile), step, 0, 0) + table(operand.matrices)[index]
    words = locate(operand.words, tile)
    if operand.terms_adjoin:
        _pack_adjoining_terms(operand, matrix, first, end, terms, words)
    else:
        _pack_adjoining_lines(operand, matrix, first, end, terms, words)
    return words


@kernel
def count_coincidences() -> Callable[..., None]:
    def run(arguments: Pointer[CoincidenceArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        target, word_count = locate(op.target, tile), (op.terms + WORD - 1) // WORD
        for step in range(steps_of(target, tile)):
            for matrix in range(tile.top, tile.bottom):
                rows = _pack(op.left, tile, step, matrix, tile.left, tile.right, op.terms)
                columns = _pack(op.right, tile, step, matrix, tile.first_channel, tile.end_channel, op.terms)
                for row in range(tile.left, tile.right):
                    for column in range(tile.first_channel, tile.end_channel, WORD):
                        total = vec.zeros(np.int32, WORD)
                        for word in range(word_count):
                            of_row = machine.pointer(at(rows, 0, word, row - tile.left), np.int32)[0]
                            of_columns = vec.load(at(columns, 0, word, column - tile.first_channel), np.int32, WORD)
                            total += vec.count_bits(of_columns & of_row)
                        deposit(at(target, step, matrix, row) + 4 * column, total, True)

    return run
