"""Converters that trade channels for blocks of pixels, as in a pixel shuffle."""

from icosa.frontend.converters import Call, converts
from icosa.ir import build
from icosa.ir.graph import Node


def _has_channels_first(call: Call) -> bool:
    """Whether the deep tensor's axis is ordered by channel and then by place in the block."""
    mode: str = call.get("mode", "DCR")
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"there is no mode {mode!r}")
    return mode == "CRD"


@converts("DepthToSpace")
def _depth_to_space(call: Call) -> Node:
    (batch, _, height, width), block = call[0].shape, call.get("blocksize")
    if _has_channels_first(call):
        y = build.transpose(build.reshape(call[0], batch, -1, block, block, height, width), 0, 1, 4, 2, 5, 3)
    else:
        y = build.transpose(build.reshape(call[0], batch, block, block, -1, height, width), 0, 3, 4, 1, 5, 2)
    return build.reshape(y, batch, -1, height * block, width * block)


@converts("SpaceToDepth")
def _space_to_depth(call: Call) -> Node:
    (batch, channels, height, width), block = call[0].shape, call.get("blocksize")
    blocks = build.reshape(call[0], batch, channels, height // block, block, width // block, block)
    order = (0, 1, 3, 5, 2, 4) if _has_channels_first(call) else (0, 3, 5, 1, 2, 4)
    return build.reshape(build.transpose(blocks, *order), batch, -1, height // block, width // block)
