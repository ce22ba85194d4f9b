"""What the networks of vector capsules share."""

from torch import Tensor

from capsnets.layers.vector import VectorClassCapsules, to_vector_capsules
from capsnets.models.base import Classifier, Output
from capsnets.routing.dynamic import length

PRIMARY_DIMENSIONS = 8


class VectorCapsNet(Classifier):
    """A stem whose output channels are primary capsules, routed straight to the class capsules of `head`."""

    head: VectorClassCapsules

    def logits(self, lengths: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, features: Tensor) -> Output:
        primary = to_vector_capsules(features, PRIMARY_DIMENSIONS)
        poses = self.head(primary)
        lengths = length(poses)
        return Output(self.logits(lengths), lengths, poses, {"primary": (primary,)})
