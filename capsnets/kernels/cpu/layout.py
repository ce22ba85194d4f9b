"""The kernel's arrays. The last axis of each is the SIMD lanes, one image a lane.

Index letters: t iteration, g group of images, w window, n child in a window, k parent, c child in the layer.

    children  [g, c, 17]            a pose, then its activation
    weight    [n, k, 16]            no lanes
    shift     [n, 4]                no lanes; added to the last column of a child's votes
    windows   [w, n]                the c of each window's children
    coupling  [g, w, n, k]          one iteration's responsibilities, or the logits before them
    parents   [g, w, k, FIELDS]     one iteration's Gaussians
    adjoint   [g, w, k, FIELDS]     the loss's gradient by one iteration's weighted sums
"""

from typing import Any

Array = Any  # a NumPy array, as annotated in compiled functions

D = 16
ACTIVATION = D

# A record holds a polynomial of the offset d = vote - mean. In `parents` it is the logit of a responsibility,
# CONSTANT + sum(SQUARE d^2), and the mean takes the place of LINEAR. In `adjoint` it is the gradient by a
# vote's weight, CONSTANT + sum(LINEAR d + SQUARE d^2). Before either, the same fields hold sums of 1, d and d^2.
MEAN = LINEAR = 0
SQUARE = D
CONSTANT = 2 * D
MASS, LOG_DET, EVIDENCE = CONSTANT + 1, CONSTANT + 2, CONSTANT + 3
BY_BETA_A, BY_BETA_U = MASS, LOG_DET  # in `adjoint`, for EM
FIELDS = CONSTANT + 4

# What the caller gets for each parent, and gives a gradient for, after the mean.
OUT_MASS, OUT_LOG_DET, OUT_EVIDENCE = D, D + 1, D + 2
OUT_FIELDS = D + 3

CHUNK = 12  # children whose poses stay in the first-level cache while all parents visit them
