"""What an artifact records of each map's weights, and those weights read back from it."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from icosa.ir.artifact.container import Artifact
from icosa.ir.encodings import ENCODINGS
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node
from icosa.ir.types import Array
from icosa.quantise.basis import Basis
from icosa.quantise.choice import Choice
from icosa.quantise.quantiser import Method
from icosa.quantise.search import expected_damage
from icosa.quantise.sites import Site, by_node
from icosa.quantise.weights import EXACT, EXTRA, LEVELS, PAIR, Encoded, Exact, Quantised, Reading
from icosa.rules.sheet import array_hash

_SHIFTS = ".shifts"
_ENCODED = LEVELS | {EXTRA.name: EXTRA}
_WIDEST_PLACE = 44
_FLAGS = ("rounded", "wide", "by_group")


def _keys(sites: list[Site]) -> dict[Site, str]:
    """Names each site by its weights' hash. Equal weights may be served differently, so repeats are numbered."""
    keys, seen = {}, Counter[str]()
    for site in sites:
        keys[site] = f"{site.hash}.{seen[site.hash]}" if seen[site.hash] else site.hash
        seen[site.hash] += 1
    return keys


def _short(place: str) -> str:
    return place if len(place) <= _WIDEST_PLACE else f"...{place[3 - _WIDEST_PLACE :]}"


def _cost(as_pairs: float, as_chosen: float, is_kl: bool) -> dict[str, Any]:
    """Two damages, as KL divergences, or as the relative RMS errors whose squares they are."""
    before, after = (float(f"{x if is_kl else math.sqrt(x):.3g}") for x in (as_pairs, as_chosen))
    return {"measure": "kl" if is_kl else "relative_rms", "as_pairs": before, "as_chosen": after}


def _entry(site: Site, key: str, choice: Choice) -> dict[str, Any]:
    weights = choice.snaps[site.weights]
    level = weights.level
    entry = {
        "place": _short(site.place),
        "weights": key,
        "precision": level.name,
        "description": ", ".join([weights.description, *["embedding"] * bool(site.table)]),
        "bytes": math.ceil(site.blocks * level.bits / 8),
        "error": float(f"{weights.error:.3g}"),
    }
    if isinstance(weights, Encoded):
        reading = weights.reading
        entry |= {"codes": array_hash(weights.snapped.codes), "table": bool(site.table), "run": reading.basis.run}
        entry |= {flag: True for flag in _FLAGS if getattr(reading, flag)}
    if (as_pairs := choice.damages.get(site)) is not None:
        entry["cost"] = _cost(as_pairs, expected_damage(as_pairs, level), choice.damage_is_kl)
    return entry


def describe_maps(choice: Choice, method: Method) -> dict[str, Any]:
    """The manifest's `maps`."""
    blocks = sum(site.blocks for site in choice.sites)
    bits = sum(site.blocks * choice.snaps[site.weights].level.bits for site in choice.sites)
    mean_bits = round(bits / blocks, 1) if blocks else PAIR.bits
    return {
        "count": sum(len(site.maps) for site in choice.sites),
        "blocks": blocks,
        "bits_per_block": int(mean_bits) if mean_bits % 1 == 0 else mean_bits,
        "precision": method.precision,
        "trial_rows": choice.trial_rows,
        "snap": asdict(method.snap),
        "activations": method.activations,
        "snapped": [_entry(site, key, choice) for site, key in _keys(choice.sites).items()],
    }


def scale_arrays(choice: Choice) -> dict[str, Array]:
    """Each map's scales and shifts, under its weights' hash. With its codes, they give the float weights it serves."""
    arrays: dict[str, Array] = {}
    for site, key in _keys(choice.sites).items():
        weights = choice.snaps[site.weights]
        if not isinstance(weights, Encoded):
            continue
        arrays[key] = np.stack([weights.snapped.exponents, weights.snapped.gains]).astype(np.int16)
        if (shifts := weights.reading.basis.shifts) is not None:
            arrays[key + _SHIFTS] = shifts
    return arrays


def stored_snaps(artifact: Artifact, sites: list[Site]) -> dict[Node, Quantised]:
    """The artifact's weights, for each site of the float program that it came from. Format 1 has only plain pairs."""
    codes = {array_hash(node.array): node.array for node in artifact.program.nodes if node.dtype in ENCODINGS}
    entries = {entry["weights"]: entry for entry in artifact.manifest["maps"]["snapped"]}
    snaps: dict[Node, Quantised] = {}
    for site, key in _keys(sites).items():
        if not (entry := entries.get(key) or entries.get(site.hash)):  # format 1 numbers no repeats
            if not site.maps:  # a table that is held in 16 bits
                continue
            raise IcosaError("the model has the artifact's weights, but not in the same maps")
        if entry.get("precision") == EXACT.name:
            snaps[site.weights] = Exact(site.weights)
            continue
        level = _ENCODED[entry.get("precision", PAIR.name)]
        scales = artifact.extras[entry["weights"]].astype(np.int32)
        snapped = level.encoding.snapped_type(codes[entry["codes"]], *scales)
        basis = Basis(artifact.extras.get(entry["weights"] + _SHIFTS), entry.get("run", 1))
        reading = Reading(basis, **{flag: entry.get(flag, False) for flag in _FLAGS})
        weights = Encoded(snapped, level, site.route, reading, entry.get("error", 0))
        snaps |= by_node(site, weights) if entry.get("table") else {site.weights: weights}
    return snaps
