"""The options that models share, each with its line of `--help`. A model's signature gives the defaults."""

from collections.abc import Mapping, Sequence
from typing import Annotated

Widths = Annotated[Sequence[int], "Channels and capsule types, layer by layer"]
StemKernel = Annotated[int, "The side of the first convolution's filters"]
Whiten = Annotated[bool, "The first convolution sees whitened patches"]
Noise = Annotated[float, "The strongest pixel noise in training, as its deviation; whitening amplifies nothing weaker"]
Iterations = Annotated[int, "Iterations of routing"]
UniformCoupling = Annotated[bool, "The control without routing: a child counts alike for every parent"]
Balanced = Annotated[bool, "A parent gains no children by its mass, so routing converges; false is the paper's rule"]
Readout = Annotated[bool, "A class capsule's pose adds to its logit, beside its votes' agreement"]
PriorValues = Annotated[
    Mapping[str, float] | None, "The Dirichlet's alpha0; the Gaussian-Wishart's m0, beta0, psi0, nu0"
]
InitScale = Annotated[float, "The spread of the transformation matrices at the start"]
Posterior = Annotated[bool, "Learn a Gaussian posterior over the transformation matrices"]
PosteriorScale = Annotated[float, "That posterior's width at the start"]
HasDecoder = Annotated[bool, "Also learn to reconstruct the image from the class capsules"]
DropoutRate = Annotated[float, "The share of features that is dropped, in training and in each draw"]
ClassDim = Annotated[int, "The dimensions of a class capsule"]
BackboneName = Annotated[str, "A name in timm.list_models(), or hf-hub:OWNER/NAME"]
Weights = Annotated[str, "published, to download them once; a file of timm's weights; or random"]
Stage = Annotated[
    int | None, "Where the backbone is cut; by default at a stride of 16, or at two thirds of a transformer"
]
Depths = Annotated[int, "How many of the backbone's stages the head reads"]
Grid = Annotated[
    int | None, "Their features are normalised, and pooled if they have far more cells a side; null for neither"
]
Frozen = Annotated[int | str | None, "How many stages never learn, or all; auto leaves it to recipe.finetune"]
Hidden = Annotated[int, "The width of the head's hidden layer; with 0 it has neither that nor attention"]
Parts = Annotated[int, "The learned parts that cells are routed to, for a second head; 0 leaves that head out"]
Contrast = Annotated[
    float | None, "The share of a frame's mean that the head takes from each cell; by default 0.9 if samples have many"
]
Mirror = Annotated[bool, "Predict from an image and its mirror image; the default is data.augment.flip"]
Bfloat16 = Annotated[bool, "The backbone and the hidden layer learn in bfloat16, where the hardware has that"]
