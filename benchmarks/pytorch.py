"""PyTorch's fastest steps, as peers. Its RAdam has no fused form, and it has no LAMB."""

import jax
import torch

from benchmarks import transformer

PEERS = {
    "AdamW, fused": lambda tensors: torch.optim.AdamW(tensors, fused=True),
    "RAdam, foreach": lambda tensors: torch.optim.RAdam(tensors, foreach=True),
}


def contender(peer, size, device="cpu"):
    """A function that takes a number of steps, for `timing.interleaved`."""

    def normal(*shape):
        tensor = 0.02 * torch.randn(shape, device=device)
        tensor.grad = 0.02 * torch.randn_like(tensor)
        return tensor

    optimizer = PEERS[peer](jax.tree.leaves(transformer.tree(size, normal)))

    def run(steps):
        for _ in range(steps):
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return run
