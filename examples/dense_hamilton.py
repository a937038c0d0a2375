"""A quaternion map that sums over every input block is dense, so lint refuses it. With a route it passes."""

import icosa
from icosa import nn

if __name__ == "__main__":
    model = nn.Sequential(nn.RoutedLinear(256, 256, keep=1), nn.ReLU(), nn.RoutedLinear(256, 64, keep=1))
    print(icosa.lint(model), icosa.lint(nn.route(model, keep=1 / 4)), sep="\n\n")
