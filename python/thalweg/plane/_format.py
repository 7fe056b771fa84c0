"""The JSON of surfaces and profiles, which docs/plane.md specifies. surface.cpp also writes it."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np

from thalweg._landscape import Array, Marker, Metrics, ProfileData, SurfaceData, Units

VERSION = 1
MAX_BYTES = 512 << 20

_FORMATS = {SurfaceData: "thalweg-surface", ProfileData: "thalweg-profile"}
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", float: "a number"}
T = TypeVar("T")


def dumps(result: SurfaceData | ProfileData) -> str:
    document = {
        "format": _FORMATS[SurfaceData if isinstance(result, SurfaceData) else ProfileData],
        "version": VERSION,
        **dataclasses.asdict(result),
    }
    for key, usual in {"maximize": (), "units": "distance", "explained_variance": None}.items():
        if document.get(key, usual) in (usual, []):
            document.pop(key, None)
    return json.dumps(_plain(document), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read(path: Path) -> SurfaceData | ProfileData:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a surface")
    try:
        document = json.loads(data, parse_int=float, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    try:
        return _result(document)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} comes twice in one object")
        result[key] = value
    return result


def _result(document: Any) -> SurfaceData | ProfileData:
    if not isinstance(document, dict) or document.get("format") not in _FORMATS.values():
        raise ValueError('this is not a saved surface: its "format" is not "thalweg-surface"')
    version = _finite(document.get("version"), "version")
    if version != VERSION:
        raise ValueError(f"its version is {version:g}, and this release of Thalweg reads version {VERSION}")
    tables = _a(dict, document.get("values"), "values")
    result = (_surface if document["format"] == _FORMATS[SurfaceData] else _profile)(document, tables)
    result.maximize = tuple(_a(list, document.get("maximize", []), "maximize"))
    if not all(isinstance(name, str) and name in tables for name in result.maximize):
        raise ValueError(f"maximize is {list(result.maximize)!r:.60}; it must name some of {list(tables)}")
    return result


def _surface(document: dict[str, Any], tables: dict[str, Any]) -> SurfaceData:
    x, y = _axis(document.get("x"), "x"), _axis(document.get("y"), "y")
    values = {}
    for name, table in tables.items():
        rows = _list_of(len(y), table, f"values[{name!r}]")
        values[name] = np.array([_row(len(x), row, f"values[{name!r}][{i}]") for i, row in enumerate(rows)])
    markers = _a(list, document.get("markers"), "markers")
    surface = SurfaceData(
        x, y, values, [_marker(each, tables, f"markers[{i}]") for i, each in enumerate(markers)]
    )
    surface.units = document.get("units", "distance")
    if surface.units not in get_args(Units):
        raise ValueError(f"units is {surface.units!r:.40}; it must be one of {get_args(Units)}")
    if (shares := document.get("explained_variance")) is not None:
        first, second = (
            _finite(one, "explained_variance") for one in _list_of(2, shares, "explained_variance")
        )
        surface.explained_variance = first, second
    return surface


def _profile(document: dict[str, Any], tables: dict[str, Any]) -> ProfileData:
    t = _axis(document.get("t"), "t")
    if (t[0], t[-1]) != (0, 1) or not tables:
        raise ValueError("a profile needs t from 0 to 1, and one metric or more")
    first, last = (_a(str, label, "a label") for label in _list_of(2, document.get("labels"), "labels"))
    values = {name: _row(len(t), row, f"values[{name!r}]") for name, row in tables.items()}
    return ProfileData(t, values, (first, last), _finite(document.get("length"), "length"))


def _marker(value: Any, tables: dict[str, Any], where: str) -> Marker:
    fields = _a(dict, value, where)

    def metrics(key: str) -> Metrics:
        numbers = _a(dict, fields.get(key), f"{where}.{key}")
        if numbers.keys() != tables.keys():
            raise ValueError(f"{where}.{key} has the metrics {list(numbers)}, not {list(tables)}")
        return {name: _number(numbers[name], f"{where}.{key}[{name!r}]") for name in tables}

    x, y, distance = (_finite(fields.get(key), f"{where}.{key}") for key in ("x", "y", "distance"))
    if distance < 0:
        raise ValueError(f"{where}.distance is {distance}; it must be 0 or more")
    trajectory = fields.get("trajectory")
    return Marker(
        _a(str, fields.get("label"), f"{where}.label"),
        x,
        y,
        distance,
        _a(bool, fields.get("anchor"), f"{where}.anchor"),
        None if trajectory is None else _a(str, trajectory, f"{where}.trajectory"),
        metrics("values"),
        metrics("plane_values"),
    )


def _a(kind: type[T], value: Any, where: str) -> T:
    if not isinstance(value, kind):
        found = "missing or null" if value is None else f"{value!r:.40}"
        raise ValueError(f"{where} is {found}; it must be {_KINDS[kind]}")
    return value


def _list_of(length: int, value: Any, where: str) -> list[Any]:
    if len(items := _a(list, value, where)) != length:
        raise ValueError(f"{where} has {len(items)} entries; it must have {length}")
    return items


def _number(value: Any, where: str) -> float:
    return math.nan if value is None else _a(float, value, where)


def _finite(value: Any, where: str) -> float:
    if not math.isfinite(number := _a(float, value, where)):
        raise ValueError(f"{where} is {number}; it must be finite")
    return number


def _row(length: int, value: Any, where: str) -> Array:
    return np.array([_number(cell, f"{where}[{i}]") for i, cell in enumerate(_list_of(length, value, where))])


def _axis(value: Any, where: str) -> Array:
    axis = np.array([_finite(each, f"{where}[{i}]") for i, each in enumerate(_a(list, value, where))])
    if len(axis) < 2 or not (axis[1:] > axis[:-1]).all():
        raise ValueError(f"{where} must hold two numbers or more, in rising order")
    return axis
