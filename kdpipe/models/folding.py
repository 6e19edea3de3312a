"""Merges the parallel branches that MobileOne, RepVGG, FastViT and their kind keep for training."""

import copy

import torch

from kdpipe.models.network import Network

_METHODS = ("fuse", "reparameterize", "switch_to_deploy")


@torch.no_grad()
def folded(network: Network) -> Network:
    """A copy for inference; or the network itself, if it has no such branches or the copy answers otherwise."""
    if not any(hasattr(module, name) for module in network.modules() for name in _METHODS):
        return network
    from timm.utils.model import reparameterize_model

    images, merged = network.example(2), copy.deepcopy(network).eval()
    expected = network.eval()(images)
    try:
        reparameterize_model(merged, inplace=True)
        gap = float((merged.eval()(images) - expected).abs().max())
    except MemoryError:
        raise
    except Exception as error:  # in a user's model, these names may mean anything
        print(f"the training branches stay: {error!r}")
        return network
    if not gap <= 5e-4 * max(1.0, float(expected.abs().max())):
        print(f"the training branches stay: merging them moves the logits by {gap:.3g}")
        return network
    return merged
