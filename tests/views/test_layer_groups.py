from dataclasses import replace

import pytest

from jupyter_rnnprof.views.layer_groups import LayerGroup, by_role, short_titles, tree
from tests.views.handmade import layer, transformer


def named(*names):
    """ "name:Kind", or "name:Kind:parameters"."""
    parts = [(*name.split(":"), 0) for name in names]
    return [replace(layer(name, 1, 1), kind=kind, parameters=int(size)) for name, kind, size, *_ in parts]


def labels(layers):
    return [(group.label, group.copies) for top in tree(layers) for group in top.walk()]


def test_every_layer_is_in_one_group():
    layers = transformer().layers
    (top,) = tree(layers)
    assert sorted(each.name for each in top.layers) == sorted(each.name for each in layers)
    assert [group.title for group in by_role(layers)][:3] == [
        "model",
        "model.blocks.0–11 ×12",
        "model.blocks.0–11.attention ×12",
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ln_1:Norm", "ln_2:Norm"], [("ln_1", 1), ("ln_2", 1)]),
        (["0:Linear:5", "1:Linear:9", "2:Linear:5"], [("0", 1), ("1", 1), ("2", 1)]),
        ([f"{at}:{'AB'[at % 2]}" for at in range(9)], [("0,2,…,8", 5), ("1,3,5,7", 4)]),
        (["b_0:B", "b_0.x:X", "b_1:B", "b_1.x:X"], [("b_0–1", 2), ("x", 1)]),
        (["0:Seq", "0.x:X", "1:Seq", "1.y:X"], [("0", 1), ("x", 1), ("1", 1), ("y", 1)]),
        (["0:B", "0.x:X", "0.bias:E", "1:B", "1.x:X"], [("0–1", 2), ("x", 1), ("bias", 1)]),
        (["m:M", "m.list.0:A", "m.list.1:B"], [("m", 1), ("list.0", 1), ("list.1", 1)]),
        ([f"m.{a}.e.{b}:E" for a in range(2) for b in range(3)], [("m.0–1.e.0–2", 6)]),
    ],
    ids=["a pair", "other sizes", "alternating", "suffixes", "other parts", "one part more", "a list", "nested"],
)
def test_only_copies_of_a_block_are_merged(names, expected):
    assert labels(named(*names)) == expected


def test_a_name_of_any_depth_is_kept_whole():
    name = "a." * 5000 + "z"
    assert [group.name for group in tree(named(f"{name}:A"))] == [name]


def test_short_titles_keep_what_tells_them_apart():
    names = [f"model.{side}.block.0–5.layer.1.DenseReluDense.wi" for side in ("encoder", "decoder")]
    alike = [f"model.towers.{side}.block.0–5.attention.output.dense" for side in ("left", "right")]
    assert short_titles([LayerGroup(name, name, ()) for name in [*names, "model.lm_head", *alike]]) == [
        "encoder…DenseReluDense.wi",
        "decoder…DenseReluDense.wi",
        "model.lm_head",
        *alike,
    ]
