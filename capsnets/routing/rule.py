"""What a fused kernel needs to know about a routing algorithm, and what it gives back."""

from typing import NamedTuple

from torch import Tensor

BAYES, EM, BALANCED = 0, 1, 2
# A balanced parent's log-density falls by at most D / 2 = 8 for each unit of its log mass. At this inverse temperature,
# a parent that has too many children cannot shed more than its excess, so the masses settle and do not swing.
TEMPER = 1 / 8


class Rule(NamedTuple):
    """The per-parent algebra. For EM, `beta0` guards the division by the mass and `psi0` floors the variance."""

    kind: int
    beta0: float
    psi0: float
    m0: float = 0.0
    alpha0: float = 1.0
    nu0: float = 17.0
    cost_scale: float = 0.0
    evidence: bool = False  # whether to compute each parent's share of the ELBO

    @property
    def is_balanced(self) -> bool:
        return self.kind == BALANCED


class Plan(NamedTuple):
    rule: Rule
    sharpness: tuple[float, ...]  # one entry an iteration; EM's inverse temperature
    costs: Tensor | None = None  # [parents, 2]: EM's beta_a and beta_u


class Parents(NamedTuple):
    """The Gaussians that routing fitted. A row is one window of one image."""

    mean: Tensor  # [rows, parents, D]
    mass: Tensor  # [rows, parents]
    log_det: Tensor  # [rows, parents]: of Psi, or of EM's variance
    evidence: Tensor | None = None  # [rows, parents]
    responsibilities: Tensor | None = None  # [rows, children, parents]
