"""The three passes over a layer's votes, which exist only in registers. All arithmetic is float32.

A program takes one window, a block of images, a block of parents and a chunk of children. Its tiles are
[images, parents, 4, 4]. Tensors are contiguous:

    poses [batch, capsules, 4, 4]    weight [count, types, 4, 4]    shift [count, 4]    children [places, count]
    per pair [batch, places, count, types]    per parent [batch, places, types, 4, 4]

The forward passes also take several draws of `weight`, which the images take in turn.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(batch: int, places: int, types: int, IMAGES: tl.constexpr, PARENTS: tl.constexpr) -> tuple:
    """This program's images b, window w and parents k, a matrix's rows i and columns j, and each entry's offset."""
    b = (tl.program_id(0) // places * IMAGES + tl.arange(0, IMAGES)).to(tl.int64)[:, None, None, None]
    w = tl.program_id(0) % places
    k = (tl.program_id(1) * PARENTS + tl.arange(0, PARENTS))[None, :, None, None]
    i, j = tl.arange(0, 4)[None, None, :, None], tl.arange(0, 4)[None, None, None, :]
    return b, w, k, i, j, ((b * places + w) * types + k) * 16 + 4 * i + j, (b < batch) & (k < types)


@triton.jit
def _matrices(weight: tl.tensor, b: tl.tensor, count: int, types: int, DRAWS: tl.constexpr) -> tl.tensor:
    """Where each image's draw of the matrices begins. With one draw, the images share their loads."""
    matrices = weight
    if DRAWS > 1:
        matrices = weight + b % DRAWS * count * types * 16
    return matrices


@triton.jit
def _votes(
    pose_rows: tl.tensor, matrix_columns: tl.tensor, shift: tl.tensor, j: tl.tensor, has_b: tl.tensor, has_k: tl.tensor
) -> tl.tensor:
    """From pointers to each row of the poses, each column of the matrices, and each row's shift."""
    votes = tl.where(j == 3, tl.load(shift), 0.0)
    for m in tl.static_range(4):
        votes = votes + tl.load(pose_rows + m, has_b, 0.0) * tl.load(matrix_columns + 4 * m, has_k, 0.0)
    return votes


@triton.jit
def sum_moments(
    poses: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    children: tl.tensor,
    centres: tl.tensor,
    shares: tl.tensor,
    linear: tl.tensor,
    square: tl.tensor,
    batch: int,
    capsules: int,
    places: int,
    count: int,
    types: int,
    IMAGES: tl.constexpr,
    PARENTS: tl.constexpr,
    CHUNK: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Each chunk's sums of share * d and share * d^2, where d = vote - centre."""
    b, w, k, i, j, entry, real = _tile(batch, places, types, IMAGES, PARENTS)
    matrices = _matrices(weight, b, count, types, DRAWS)
    centre = tl.load(centres + entry, real, 0.0)
    first, second = tl.zeros((IMAGES, PARENTS, 4, 4), tl.float32), tl.zeros((IMAGES, PARENTS, 4, 4), tl.float32)
    for step in range(CHUNK):
        n = tl.program_id(2) * CHUNK + step
        if n < count:
            rows = poses + (b * capsules + tl.load(children + w * count + n)) * 16 + 4 * i
            d = _votes(rows, matrices + (n * types + k) * 16 + j, shift + 4 * n + i, j, b < batch, k < types) - centre
            weighted = tl.load(shares + ((b * places + w) * count + n) * types + k, real, 0.0) * d
            first += weighted
            second += weighted * d
    chunk = tl.program_id(2).to(tl.int64) * batch * places * types * 16
    tl.store(linear + chunk + entry, first, real)
    tl.store(square + chunk + entry, second, real)


@triton.jit
def evaluate_polynomial(
    poses: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    children: tl.tensor,
    centres: tl.tensor,
    linear: tl.tensor,
    square: tl.tensor,
    values: tl.tensor,
    batch: int,
    capsules: int,
    places: int,
    count: int,
    types: int,
    IMAGES: tl.constexpr,
    PARENTS: tl.constexpr,
    CHUNK: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """sum(linear * d + square * d^2) for each vote."""
    b, w, k, i, j, entry, real = _tile(batch, places, types, IMAGES, PARENTS)
    matrices = _matrices(weight, b, count, types, DRAWS)
    centre = tl.load(centres + entry, real, 0.0)
    slope, curvature = tl.load(linear + entry, real, 0.0), tl.load(square + entry, real, 0.0)
    for step in range(CHUNK):
        n = tl.program_id(2) * CHUNK + step
        if n < count:
            rows = poses + (b * capsules + tl.load(children + w * count + n)) * 16 + 4 * i
            d = _votes(rows, matrices + (n * types + k) * 16 + j, shift + 4 * n + i, j, b < batch, k < types) - centre
            value = tl.sum(tl.sum((slope + curvature * d) * d, 3, keep_dims=True), 2, keep_dims=True)
            tl.store(values + ((b * places + w) * count + n) * types + k, value, real)


@triton.jit
def pull_back_votes(
    poses: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    children: tl.tensor,
    centres: tl.tensor,
    shares: tl.tensor,
    linear: tl.tensor,
    square: tl.tensor,
    by_poses: tl.tensor,
    by_weight: tl.tensor,
    batch: int,
    capsules: int,
    places: int,
    count: int,
    types: int,
    IMAGES: tl.constexpr,
    PARENTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Add the gradient of sum(share * (linear * d + square * d^2)) to `by_poses` and `by_weight`."""
    b, w, k, i, j, entry, real = _tile(batch, places, types, IMAGES, PARENTS)
    centre = tl.load(centres + entry, real, 0.0)
    slope, curvature = tl.load(linear + entry, real, 0.0), 2 * tl.load(square + entry, real, 0.0)
    for step in range(CHUNK):
        n = tl.program_id(2) * CHUNK + step
        if n < count:
            rows = (b * capsules + tl.load(children + w * count + n)) * 16 + 4 * i
            columns = (n * types + k) * 16 + j
            d = _votes(poses + rows, weight + columns, shift + 4 * n + i, j, b < batch, k < types) - centre
            by_vote = tl.load(shares + ((b * places + w) * count + n) * types + k, real, 0.0) * (slope + curvature * d)
            for m in tl.static_range(4):
                to_pose = by_vote * tl.load(weight + columns + 4 * m, k < types, 0.0)
                to_pose = tl.sum(tl.sum(to_pose, 3, keep_dims=True), 1, keep_dims=True)
                tl.atomic_add(by_poses + rows + m, to_pose, b < batch, sem="relaxed")
                to_matrix = by_vote * tl.load(poses + rows + m, b < batch, 0.0)
                to_matrix = tl.sum(tl.sum(to_matrix, 2, keep_dims=True), 0, keep_dims=True)
                tl.atomic_add(by_weight + columns + 4 * m, to_matrix, k < types, sem="relaxed")
