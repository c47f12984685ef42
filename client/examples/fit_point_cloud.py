"""Bends a sphere of points into a torus, by gradient descent on the Chamfer loss.

    pip install "tensorwire[cpu,torch]"
    python fit_point_cloud.py
    python fit_point_cloud.py scan.npy --output fitted.npy

The loss needs each point's nearest neighbour in the other cloud. Through `torch.cdist` that takes a
matrix of all pairs, and here the memory grows only with the points.
"""

import argparse

import numpy as np
import torch

import tensorwire
import tensorwire.torch

LEARNING_RATE = 0.01


def chamfer(client, x, y):
    """The mean squared distance from each cloud to the other. Batches of clouds work too."""
    there, _ = tensorwire.torch.knn(client, x, y, 1, metric="sqeuclidean")
    back, _ = tensorwire.torch.knn(client, y, x, 1, metric="sqeuclidean")
    return there.mean() + back.mean()


def torus(points):
    around, across = 2 * torch.pi * torch.rand(2, points)
    radius = 1 + 0.3 * across.cos()
    return torch.stack([radius * around.cos(), radius * around.sin(), 0.3 * across.sin()], dim=1)


def fit(client, target, points, steps):
    """The network moves each point of the sphere, so that neighbours stay together."""
    sphere = torch.nn.functional.normalize(torch.randn(points, target.shape[1]), dim=1)
    layers = [torch.nn.Linear(target.shape[1], 64), torch.nn.GELU(), torch.nn.Linear(64, 64)]
    network = torch.nn.Sequential(*layers, torch.nn.GELU(), torch.nn.Linear(64, target.shape[1]))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = chamfer(client, sphere + network(sphere), target)
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step}: Chamfer loss {loss.item():.5f}")
    return (sphere + network(sphere)).detach()


def main():
    parser = argparse.ArgumentParser(description="Fits a sphere of points to another cloud.")
    parser.add_argument("target", nargs="?", help="a .npy file with a row for each point")
    parser.add_argument("--points", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", help="a .npy file for the fitted points")
    options = parser.parse_args()

    torch.manual_seed(0)
    # PyTorch's idle threads spin, on the cores that the searches need.
    torch.set_num_threads(1)
    target = torch.from_numpy(np.load(options.target)) if options.target else torus(options.points)
    centre = target.double().mean(dim=0)
    size = (target - centre).square().sum(dim=1).mean().sqrt()
    with tensorwire.embedded() as client:
        fitted = fit(client, ((target - centre) / size).float(), options.points, options.steps)
    if options.output:
        np.save(options.output, fitted * size + centre)


if __name__ == "__main__":
    main()
