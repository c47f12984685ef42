"""A row's data as PyTorch tensors, for peers."""


def torch_tensors(d, names, on):
    """The arrays of ``d`` in ``names``, on the device that a workload's ``on`` stands for."""
    import torch

    device = "cuda" if on == "gpu" else "cpu"
    return [torch.from_numpy(getattr(d, name)).to(device) for name in names.split()]


def torch_backward(forward, d, on):
    """Times autograd's backward pass alone through ``forward(x, y)``, though ours has no forward
    pass to lean on."""
    import torch

    x, y, grad = torch_tensors(d, "x y grad", on)
    result = forward(x.requires_grad_(), y.requires_grad_())
    return lambda: torch.autograd.grad(result, (x, y), grad, retain_graph=True)
