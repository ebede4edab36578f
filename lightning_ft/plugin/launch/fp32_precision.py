"""Torch's settings of TF32 and the like, read in one process and set in another.

They have two interfaces. The newer is a tree of `fp32_precision` values, whose getters answer with a parent's value
where a child has none. The older is two flags, whose getters raise when the tree disagrees with them, and whose setters
overwrite its leaves. So neither can be copied by getting and setting.
"""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass

import torch

_Node = tuple[str, str]
"""A backend and an operation."""

_ROOT = "generic", "all"
_PARENTS = (_ROOT, ("cuda", "all"), ("mkldnn", "all"))
_LEAVES = tuple((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn"))


@dataclass(frozen=True)
class Fp32Precision:
    matmul: str
    cudnn_allows_tf32: bool
    own: dict[_Node, str]
    """What each node answers when its parents have no value."""
    following: frozenset[_Node]
    """The leaves that yield to a parent. In newer releases, cuDNN's do so at first, though they say "tf32"."""

    @classmethod
    def read(cls) -> "Fp32Precision":
        with ExitStack() as undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch 2.9 warns of the older interface.
            own = {}
            for node in _PARENTS:
                own[node] = _get(node)
                undo.callback(_set, node, own[node])
                _set(node, "none")
            own |= {leaf: _get(leaf) for leaf in _LEAVES}
            _set(_ROOT, "ieee")
            following = frozenset(leaf for leaf in _LEAVES if own[leaf] != "ieee" == _get(leaf))
            for leaf in set(_LEAVES) - following:
                undo.callback(_set, leaf, own[leaf])
                _set(leaf, "ieee")
            # With TF32 off throughout the tree, the first getter never raises, and the second only if its flag is on.
            matmul = torch.get_float32_matmul_precision()
            try:
                cudnn_allows_tf32 = torch.backends.cudnn.allow_tf32
            except RuntimeError:
                cudnn_allows_tf32 = True
        return cls(matmul, cudnn_allows_tf32, own, following)

    def apply(self) -> None:
        """Sets only what differs, since no setter brings a leaf's first state back."""
        now = self.read()
        if now.matmul != self.matmul:
            torch.set_float32_matmul_precision(self.matmul)
        if now.cudnn_allows_tf32 != self.cudnn_allows_tf32:
            torch.backends.cudnn.allow_tf32 = self.cudnn_allows_tf32
        now = self.read()
        for node, value in self.own.items():
            if (now.own[node], node in now.following) != (value, node in self.following):
                _set(node, value)


# Not through `torch.backends`, whose `mkldnn.fp32_precision` reads its own node, but writes the root.
def _get(node: _Node) -> str:
    return torch._C._get_fp32_precision_getter(*node)


def _set(node: _Node, value: str) -> None:
    torch._C._set_fp32_precision_setter(*node, value)
