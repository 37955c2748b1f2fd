"""Rotations that spread a few large channels over all of them, and need no seed."""

import numpy as np

from context_bins.contract.tensors import Array


def power_of_two_in(size: int) -> int:
    return size & -size


def sylvester(size: int) -> Array:
    """Hadamard's matrix for a power of two, scaled to be a rotation."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return matrix


def spreading_rotation(size: int) -> Array:
    """Sylvester's where there is one, as AIMET has it. An odd factor of the size gets Hartley's transform."""
    odd = size // power_of_two_in(size)
    angles = 2 * np.pi * np.outer(np.arange(odd), np.arange(odd)) / odd
    return np.kron((np.cos(angles) + np.sin(angles)) / np.sqrt(odd), sylvester(size // odd))
