"""A checkpoint may leave out the large tensors that another one holds, as a study's folds do with their backbone."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_LEAST_BYTES = 2**12
_MARK = "borrowed_tensor"  # A dict of this one key stands for the tensor with that digest.


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor) or (isinstance(value, dict) and _MARK in value):
        return replace(value)
    if isinstance(value, dict):
        return {key: _replaced(item, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, replace) for item in value)
    return value


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.nbytes >= _LEAST_BYTES


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensors_of(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the large tensors that the checkpoint itself holds, by their digests."""
    found: dict[int, Any] = {}  # An ensemble names its backbone's tensors once for each member.
    _replaced(dict(checkpoint), lambda value: found.setdefault(id(value), value))
    return {_digest(tensor): tensor for tensor in filter(_is_large, found.values())}


def without_tensors(checkpoint: Mapping[str, Any], lenders: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    """Leaves out what the lenders hold. Each lender is named by its path from the checkpoint's folder."""
    needed: set[str] = set()

    def borrow(value: Any) -> Any:
        digest = _digest(value) if _is_large(value) else ""
        for lender, tensors in lenders.items():
            if digest in tensors:
                needed.add(lender)
                return {_MARK: digest}
        return value

    thinned: dict[str, Any] = _replaced(dict(checkpoint), borrow)
    return thinned | ({"lenders": sorted(needed)} if needed else {})


def with_tensors(checkpoint: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the whole checkpoint again. Raises a KeyError if a tensor is not among those given."""
    whole: dict[str, Any] = _replaced(
        dict(checkpoint), lambda value: value if isinstance(value, Tensor) else tensors[value[_MARK]]
    )
    del whole["lenders"]
    return whole
