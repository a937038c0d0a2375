"""Codebooks from the rows `[images, patches, V, D]` that a model gives, and rows in terms of a codebook.

A `source` is those rows, as an array or a tensor, or a module or function that gives them for `inputs`. Rows
`[images, V, D]` are one patch an image, and `[V, D]` are one image too. Results are NumPy arrays.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from icosa.geometry.codebooks.projective import THRESHOLD, Array, as_real, collapse, nearest_axis, unit, unit_axes

_BATCH = 64  # images that a model is given at a time
# Each turns [groups, members, V, D] into [groups, rows, D].
AGGREGATIONS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda x: x.mean(1, dtype=np.float64),
    "median": lambda x: np.median(x, 1),
    "first": lambda x: x[:, 0].copy(),
    "cat": lambda x: x.reshape(len(x), -1, x.shape[-1]),
}


def _call(model: Any, inputs: Any) -> Any:
    """Calls the model. A torch module runs in evaluation mode, with no gradient, and is left as it was."""
    torch = sys.modules.get("torch")  # if the model is a torch module, torch is already imported
    with ExitStack() as stack:
        if torch:
            stack.enter_context(torch.no_grad())
        if torch and isinstance(model, torch.nn.Module):
            for layer in model.modules():
                stack.callback(setattr, layer, "training", layer.training)
            model.eval()
            inputs = inputs if torch.is_tensor(inputs) else torch.tensor(np.ascontiguousarray(inputs))
            weights = next((x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()), inputs)
            inputs = inputs.to(weights if inputs.is_floating_point() else weights.device)
        result = model(inputs)
    for key in ("svd", "M"):  # where geolip-svae's models put them
        result = result.get(key, result) if isinstance(result, Mapping) else result
    if isinstance(result, Mapping | tuple):
        raise ValueError(f"the model gives a {type(result).__name__}: pass a function that picks the rows out of it")
    return result


def _batches(source: Any, inputs: Any, patch_idx: int | None) -> Iterator[Array]:
    if callable(source) != (inputs is not None):
        raise ValueError("a model needs inputs to give rows" if inputs is None else "inputs need a model, not rows")
    if inputs is not None and not len(inputs):
        raise ValueError("there are no inputs")
    for start in range(0, 1 if inputs is None else len(inputs), _BATCH):
        rows = as_real(source if inputs is None else _call(source, inputs[start : start + _BATCH]))
        if not 2 <= rows.ndim <= 4 or not rows.size or rows.shape[-1] < 2:
            raise ValueError(
                "the rows must be [images, patches, V, D], [images, V, D] or [V, D], "
                f"none of them empty and D at least 2, not {list(rows.shape)}"
            )
        patches = rows.shape[1] if rows.ndim == 4 else 1
        if patch_idx is not None and not -patches <= patch_idx < patches:
            raise ValueError(f"there is no patch {patch_idx}: the last is {patches - 1}")
        yield rows[:, patch_idx].copy() if patch_idx is not None and rows.ndim == 4 else rows


def aggregate(
    source: Any, inputs: Any = None, *, sample_agg: str = "mean", patch_agg: str = "mean", patch_idx: int | None = None
) -> Array:
    """One table of rows: patches are aggregated, or only `patch_idx` is read, and then images are."""
    for name in (sample_agg, patch_agg):
        if name not in AGGREGATIONS:
            raise ValueError(f"there is no aggregation {name!r}: choose from {', '.join(AGGREGATIONS)}")
    batches = _batches(source, inputs, patch_idx)
    images = np.concatenate([AGGREGATIONS[patch_agg](x) if x.ndim == 4 else x for x in batches])
    return images if images.ndim == 2 else np.asarray(AGGREGATIONS[sample_agg](images[None])[0])


def compute_axis_codebook(
    source: Any,
    inputs: Any = None,
    *,
    sample_agg: str = "mean",
    patch_agg: str = "mean",
    patch_idx: int | None = None,
    threshold: float = THRESHOLD,
    mutual: bool = False,
) -> Array:
    """The axes `[n_axes, D]` that the aggregated rows collapse to."""
    rows = aggregate(source, inputs, sample_agg=sample_agg, patch_agg=patch_agg, patch_idx=patch_idx)
    return collapse(rows, threshold, mutual).axes


def compute_axis_codebooks(banks: Any, inputs: Any = None, **options: Any) -> dict[Any, Array]:
    """A codebook for each source in a dict or a list, under its key or position. All get the same inputs."""
    if not hasattr(banks, "items") and not hasattr(banks, "__iter__"):
        raise ValueError(f"the banks are a dict or a list of sources, not a {type(banks).__name__}")
    codebooks = {}
    for name, bank in banks.items() if hasattr(banks, "items") else enumerate(banks):
        try:
            codebooks[name] = compute_axis_codebook(bank, inputs, **options)
        except ValueError as error:
            raise ValueError(f"bank {name!r}: {error}") from error
    return codebooks


def _units(source: Any, codebook: Any, inputs: Any, patch_idx: int | None) -> tuple[Array, Array]:
    axes, rows = unit_axes(codebook), np.concatenate(list(_batches(source, inputs, patch_idx)))
    if rows.shape[-1] != axes.shape[1]:
        raise ValueError(f"the rows have {rows.shape[-1]} dimensions, and the axes {axes.shape[1]}")
    return unit(rows), axes


def encode_axes(source: Any, codebook: Any, inputs: Any = None, *, patch_idx: int | None = None) -> Array:
    """Each row's absolute cosine with each axis, `[images, patches, V, n_axes]`. `patch_idx` drops the patches."""
    rows, axes = _units(source, codebook, inputs, patch_idx)
    cosines: Array = rows @ axes.T
    np.abs(cosines, out=cosines)
    return cosines.clip(max=1, out=cosines)


def quantize_axes(
    source: Any, codebook: Any, inputs: Any = None, *, patch_idx: int | None = None, return_sign: bool = False
) -> Any:
    """The argmax of `encode_axes`, lowest on a tie. With `return_sign`, also the cosine's sign: +1 for a zero row."""
    rows, axes = _units(source, codebook, inputs, patch_idx)
    index, cosines = (x.reshape(rows.shape[:-1]) for x in nearest_axis(rows.reshape(-1, rows.shape[-1]), axes))
    return (index, np.where(cosines < 0, -1, 1)) if return_sign else index
