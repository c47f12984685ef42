"""A row's data as PyTorch tensors, for peers."""


def torch_tensors(d, names):
    """The arrays of ``d`` that have the space-separated ``names``."""
    import torch

    return [torch.from_numpy(getattr(d, name)) for name in names.split()]


def torch_backward(forward, d):
    """Times autograd's backward pass alone through ``forward(x, y)``, though ours has no forward
    pass to lean on."""
    import torch

    x, y, grad = torch_tensors(d, "x y grad")
    result = forward(x.requires_grad_(), y.requires_grad_())
    return lambda: torch.autograd.grad(result, (x, y), grad, retain_graph=True)
