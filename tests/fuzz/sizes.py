"""A random computation with some of its extents made to vary, and inputs at a few of its sizes."""

import copy
from contextlib import suppress

import ray_msched as ms
from ray_msched.ir.reference import expect
from ray_msched.ir.sizes import shape_at


def with_sizes(dag, rng):
    """Each extent at or near a chosen number follows a size, and so does each such integer in a formula."""
    stored = dag.as_json()
    extents = sorted({extent for tensor in dag.inputs for extent in tensor.shape if extent > 1})
    for attempt in range(12 if extents else 0):
        chosen = rng.sample(extents, min(len(extents), rng.choice((1, 1, 2, 3)) if attempt < 6 else 1))
        with suppress(ms.Error):
            sized = ms.ComputeDAG.from_json(_varied(stored, chosen, rng))
            return sized if sized.sizes else dag
    return dag


def _varied(stored, chosen, rng):
    stored = copy.deepcopy(stored)
    structure, follows = stored["structure"], {}
    for number, high in enumerate(chosen):
        near = {
            high + 2: [2, [1, number]],
            2 * high: [0, [2, number]],
            -(-high // 2): [0, [1, [1, [1, number]], 2]],
        }
        follows = {key: value for key, value in near.items() if key > 1 and rng.random() < 0.6} | follows
        follows[high] = [0, [1, number]]
    structure["sizes"] = [[rng.choice((1, 1, rng.randint(1, high - 1))), high, []] for high in chosen]
    stored["labels"].append([f"s{number}" for number in range(len(chosen))])
    for entry in structure["tensors"]:
        if "shape" in entry and any(extent in follows for extent in entry["shape"]):
            entry.update(shape=[follows.get(extent, extent) for extent in entry["shape"]], constant=False)
        elif "nodes" in entry:
            _vary_nodes(entry, follows, chosen)
    return stored


def _vary_nodes(entry, follows, chosen):
    rows, moved = [], {}
    for place, row in enumerate(entry["nodes"]):
        if row[0] == "axis":
            row = ["axis", follows.get(row[1], row[1])]
        elif row[:2] == ["const", "int64"] and int(row[2]) in chosen:
            row = ["size", chosen.index(int(row[2]))]
        elif row[:2] == ["const", "int64"] and int(row[2]) + 1 in chosen and int(row[2]) > 2:
            rows += [["size", chosen.index(int(row[2]) + 1)], ["const", "int64", "1"]]
            row = ["sub", "int64", [len(rows) - 2, len(rows) - 1]]
        elif row[0] != "const":
            is_reduction = row[0] != "read" and isinstance(row[1], int)
            row = [row[0], moved[row[1]] if is_reduction else row[1], [moved[arg] for arg in row[2]]]
        moved[place] = len(rows)
        rows.append(row)
    entry.update(nodes=rows, body=moved[entry["body"]])


def samples(dag, inputs, rng):
    """The sizes, the inputs cut to them, and the reference; None if an index is out of range."""
    points = [
        {each: each.high for each in dag.sizes},
        {each: rng.choice((each.low, each.low, each.high)) for each in dag.sizes},
        *({each: rng.randint(each.low, each.high) for each in dag.sizes} for _ in range(2)),
    ]
    for point in {tuple(each.values()): each for each in points}.values():
        cut = [
            array[tuple(map(slice, shape_at(tensor.shape, point)))].copy() if tensor.ndim else array
            for tensor, array in zip(dag.inputs, inputs, strict=True)
        ]
        values = {each.name: value for each, value in point.items()}
        try:
            yield values, cut, expect(dag.at(values) if values else dag, cut)
        except ms.Error as error:
            # A kernel need not compute an element that no output depends on.
            if str(error).startswith("gathered reads"):
                yield values, cut, None
            elif not (values and "out of range" in str(error)):
                raise
