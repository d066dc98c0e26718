"""The options of rotary embeddings, which config.json may hold in three places. `model.positions` applies them.

transformers 4 has `rope_theta` beside a `rope_scaling` dict. transformers 5 has both in `rope_parameters`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.catalog.architecture import Architecture
from workbench.catalog.features.keys import Reader
from workbench.errors import ConfigError, suggest

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LENGTH = "max_position_embeddings"
_OUTSIDE_TOO = ("rope_theta", "partial_rotary_factor")
_DICTS = ("rope_scaling", "rope_parameters")


class _Keys(NamedTuple):
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_TYPES = {
    "default": _Keys(),
    "linear": _Keys(("factor",)),
    "llama3": _Keys(("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH)),
    "dynamic": _Keys(("factor", _LENGTH)),
    "yarn": _Keys(
        ("factor", _ORIGINAL_LENGTH),
        ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class Rope(NamedTuple):
    theta: float
    scaling: dict[str, Any] | None  # as `Architecture.rope_scaling`
    share: float  # of a head's channels that turn


def _gather(source: Mapping[str, Any], config: Reader) -> dict[str, Any]:
    """The options of the file, or of the overrides, in one dict. As in transformers, an inner one beats an outer."""
    dicts = {key: source[key] for key in _DICTS if source.get(key)}
    for key, options in dicts.items():
        if not isinstance(options, dict):
            raise config.error(key, "should be of type dict")
    outer = {key: source.get(key) for key in _OUTSIDE_TOO}
    if "rope_scaling" in dicts:  # it replaces rope_parameters, whose theta is then only a last resort
        in_order = [_without_scaling(dicts.get("rope_parameters", {})), outer, dicts["rope_scaling"]]
    else:
        in_order = [outer, dicts.get("rope_parameters", {})]
    found = {key: value for options in in_order for key, value in options.items() if value is not None}
    if "type" in found:  # its older name
        found.setdefault("rope_type", found.pop("type"))
    return found


def _without_scaling(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _OUTSIDE_TOO if key in options}


def _scaling(kind: str, options: Reader, config: Reader) -> dict[str, Any] | None:
    required, optional = _TYPES[kind]
    lengths = {}  # that may stand outside the dict
    if _ORIGINAL_LENGTH in required and _ORIGINAL_LENGTH not in options.values:
        lengths[_ORIGINAL_LENGTH] = config.get(config.which(_ORIGINAL_LENGTH, _LENGTH), float)
    if _LENGTH in required:
        lengths[_LENGTH] = config.get(_LENGTH, float)
    found = {key: lengths.get(key) or options.get(key, float) for key in required}
    for key in optional:
        if key in options.values:
            found[key] = options.get(key, bool) if key == "truncate" else options.get(key, float, 0.0)
    return found or None


def read_rope(config: Reader, *, turns_part: bool) -> Rope:
    """An override of one option keeps the file's others. One that names a type, or is None, replaces the scaling."""
    config.asked |= {*_OUTSIDE_TOO, *_DICTS}
    from_file = _gather(config.file, config)
    overridden = _gather(config.overrides, config)
    if "rope_type" in overridden or any(not config.overrides[key] for key in _DICTS if key in config.overrides):
        from_file = _without_scaling(from_file)
    key = config.which(*_DICTS)
    origin = f"{config.origin}, {key}" if config.values.get(key) else config.origin
    options = Reader(from_file, overridden, origin, is_nested=True)

    kind = options.get("rope_type", str, "default")
    is_by_layer = any(isinstance(value, dict) for value in options.values.values())
    if kind not in _TYPES or is_by_layer:
        config.unimplemented(key, f"the rotary types are {', '.join(_TYPES)}, the same in every layer")
        kind = "default"
    share = options.get("partial_rotary_factor", float, 1.0)
    if share != 1 and not turns_part:
        where = "partial_rotary_factor" if "partial_rotary_factor" in config.values else key
        config.unimplemented(where, "this family turns all of a head")
        share = 1.0
    theta = options.get("rope_theta", float, 1e4)
    try:
        scaling = _scaling(kind, options, config)
    except ConfigError:
        if not config.shape_only:
            raise
        config.unimplemented(key)
        scaling = None
    if (unread := overridden.keys() - options.asked) and key not in config.passed_over:
        raise options.error(min(unread), f"is no option of {kind} rotary. {suggest(min(unread), options.asked)}")
    if config.shape_only and kind == "dynamic":  # only a run must keep within its length
        scaling = None
    return Rope(theta, scaling, share)


def write_rope(model: Architecture) -> dict[str, Any]:
    """In the form of transformers 4, which 5 and PaddleNLP read too."""
    keys: dict[str, Any] = {"rope_theta": model.rope_theta, "rope_scaling": None}
    if model.rope_scaling:
        keys["rope_scaling"] = scaling = {"rope_type": model.rope_type, **model.rope_scaling}
        if _ORIGINAL_LENGTH in scaling:
            scaling[_ORIGINAL_LENGTH] = int(scaling[_ORIGINAL_LENGTH])
        if _LENGTH in scaling:
            keys[_LENGTH] = int(scaling.pop(_LENGTH))
    return keys
