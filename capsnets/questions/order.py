"""What the order of grades adds to their probabilities [samples, grades], which run from the lowest grade."""

import math

import torch
from torch import Tensor

CLEAR_ORDER = 2.0  # standard errors of `order_evidence`
_MOST_STRETCH = 1.25
Line = tuple[float, float]  # the centre and the stretch of the expected grade


def or_worse(probabilities: Tensor) -> Tensor:
    """Returns the probability of each grade or a higher one."""
    return probabilities.flip(-1).cumsum(-1).flip(-1)


def expected_grades(probabilities: Tensor) -> Tensor:
    return (probabilities * torch.arange(probabilities.shape[-1], device=probabilities.device)).sum(-1)


def line_for(probabilities: Tensor) -> Line:
    """Expected grades vary less than true ones. They agree best, by quadratic kappa, once they vary as much."""
    shares = probabilities.mean(0)
    centre = float(expected_grades(shares))
    variance = float((shares * (torch.arange(len(shares)) - centre).square()).sum())
    deviation = max(float(expected_grades(probabilities).std(correction=0)), 1e-9)
    return centre, min(_MOST_STRETCH, variance**0.5 / deviation)


def rounded_grades(probabilities: Tensor, line: Line) -> Tensor:
    centre, stretch = line
    stretched = centre + stretch * (expected_grades(probabilities) - centre)
    return stretched.round().clamp(0, probabilities.shape[1] - 1).long()


def order_evidence(probabilities: Tensor, labels: Tensor) -> float:
    """Says in standard errors how much more probable a label's near grades are than its far ones.

    Mere codes give about zero. Each grade is set against its own mean, so that a common one counts for nothing.
    """
    probabilities, labels = probabilities.detach().cpu().double(), labels.cpu()
    distances = (torch.arange(probabilities.shape[1]) - labels[:, None]).abs().double()
    is_wrong = (distances > 0).double()

    def centred(values: Tensor, dimension: int) -> Tensor:
        means = (values * is_wrong).sum(dimension, keepdim=True) / is_wrong.sum(dimension, keepdim=True).clamp_min(1)
        return (values - means) * is_wrong

    votes = -(centred(probabilities.clamp_min(1e-12).log(), 0) * centred(distances, 1)).sum(1)
    if len(votes) < 2 or not (deviation := float(votes.std())) > 1e-9:
        return 0.0
    return float(votes.mean()) / deviation * math.sqrt(len(votes))


def range_scores(probabilities: Tensor, sure: float) -> Tensor:
    """Returns for each grade the probability that a range has gathered when it takes that grade in.

    The range grows from the most probable grade, each time by its more probable neighbour. The first neighbour comes
    free unless that grade is `sure`: two grades need no referral, and they spare other images a third.
    """
    grades = torch.arange(probabilities.shape[1])
    inside = (grades == probabilities.argmax(1, keepdim=True)).to(probabilities.dtype)
    scores = torch.zeros_like(probabilities)
    adjacent = ((grades - grades[:, None]).abs() == 1).to(probabilities.dtype)
    for step in range(len(grades) - 1):
        is_beside = (inside @ adjacent) * (1 - inside) > 0
        added = grades == torch.where(is_beside, probabilities, -1.0).argmax(1, keepdim=True)
        gathered = (probabilities * inside).sum(1, keepdim=True)
        scores = torch.where(added, gathered if step else gathered * (gathered >= sure), scores)
        inside = inside + added
    return scores


def filled_between(members: Tensor) -> Tensor:
    """Returns bool [samples, grades] with all grades from each set's lowest to its highest."""
    counts = members.float()
    below = counts.cumsum(1)
    return (below > 0) & (counts.sum(1, keepdim=True) - below + counts > 0)
