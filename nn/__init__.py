"""PyTorch layers and losses that obey the rules, in training as well as at serving."""

from icosa.nn.checkpoint import load, save
from icosa.nn.containers import Residual, Sequential, Step
from icosa.nn.layers import Embedding, Gate, GatedUnit, Head, ReLU, Resize, RMSNorm, gate, log_score
from icosa.nn.ngrams import NgramEmbedding
from icosa.nn.quantiser import AxisQuantiser
from icosa.nn.quaternion import RoutedLinear, TopKLinear, hamilton
from icosa.nn.recurrent import CausalConv, Recurrence
from icosa.nn.routing import route
from icosa.nn.snapping import harden, snap_activations, snap_weights

__all__ = [
    "AxisQuantiser",
    "CausalConv",
    "Embedding",
    "Gate",
    "GatedUnit",
    "Head",
    "NgramEmbedding",
    "RMSNorm",
    "ReLU",
    "Recurrence",
    "Residual",
    "Resize",
    "RoutedLinear",
    "Sequential",
    "Step",
    "TopKLinear",
    "gate",
    "hamilton",
    "harden",
    "load",
    "log_score",
    "route",
    "save",
    "snap_activations",
    "snap_weights",
]
