"""The README's tables, from made-up snapshots."""

import pytest

from history import figures, peers, store
from history.checkout import Refusal
from tests.history import standin
from tests.history.site.synthetic import History


def case(family, name, ours, runs_on=None, **rivals):
    names = {"family": family, "runs_on": runs_on or family, "key": [name]}
    return names | {"ours": ours, "floor": {}, "peers": rivals}


def snapshot(*cases):
    facts = {"device": "Toy_GPU", "torch": "2.13"}
    return {"commit": "a" * 40, "facts": facts, "packages": {}, "cases": list(cases)}


def rows(table):
    return standin.rows(table.replace("\N{MULTIPLICATION SIGN}", "x"))


def test_a_model_stands_against_the_stock_one_and_its_quickest_peer_at_full_depth():
    cut = case("models", "decode 1x8 layers=2", {"wall": 1}, "codec", eager={"wall": 100})
    parts = [
        case("models", "decode 1x8", {"wall": 1}, "codec", eager={"wall": 9}, rival={"wall": 4}),
        case("models", "decode 8x8", {"gpu": 2, "wall": 9}, "codec", eager={"gpu": 2, "wall": 90}),
        case("models", "train 1x8", {"wall": 1}, "mamba3", rival={"wall": 2}),
        case("models", "prefill 1x8", {"wall": 1}, "pruning", stock={"wall": 3}),
        case("models", "alone 1x8", {"wall": 1}, "layout"),
        case("codec", "product 1x8", {"gpu": 1}, dense={"gpu": 3}),
    ]
    found = figures.tables(snapshot(cut), parts)
    assert rows(found["models"]) == [
        [
            "`decode`",
            "codec",
            "3.00x (1.00 to 9.00, 2 cases)",
            "2.00x (1.00 to 4.00, 2 cases)",
            "eager; rival",
        ],
        ["`train`", "mamba3", "no peer", "2.00x", "rival"],
        ["`prefill`", "pruning", "3.00x", "3.00x", "stock"],
    ]
    assert rows(found["kernels"]) == []


def test_each_peer_that_wins_is_named_with_the_worst_case_on_any_clock():
    tracked = snapshot(
        case("codec", "product 1x8", {"gpu": 1.02}, dense={"gpu": 1}, rival={"gpu": 1}),
        case("codec", "product 2x8", {"gpu": 9}, dense={"gpu": 1}),
        case("layout", "pool 1x8", {"gpu": 1, "wall": 3}, eager={"gpu": 2, "wall": 2}),
        case("models", "step 1x8", {"wall": 1, "latency": 5}, rival={"wall": 2, "latency": 4}),
    )
    # A part's figure replaces the tracked one, so that a case counts once.
    parts = [case("codec", f"product {n}x8", {"gpu": n}, dense={"gpu": 1}) for n in (2, 4)]
    assert rows(figures.tables(tracked, parts)["losses"]) == [
        ["`product`", "dense", "2 of 3", "4.00x the GPU time", "4x8"],
        ["`pool`", "eager", "1 of 1", "1.50x the wall time", "1x8"],
        ["`step`", "rival", "1 of 1", "1.25x the latency", "1x8"],
    ]


def test_the_stock_model_is_a_peer_and_the_floor_is_none():
    yardsticks = {"fastkern": False, "stock": True, "floor": True}
    timed = {"timings": {"wall": {"median": 1}}}
    found = {name: timed | {"is_yardstick": flag} for name, flag in yardsticks.items()}
    compared = {"family": "models", "runs_on": "pruning", "case": ["prefill 1x8"], "rows": found}
    assert peers._medians(compared)["peers"] == {"stock": {"wall": 1}}


def test_only_the_newest_commit_with_peers_counts(tmp_path):
    history = History(tmp_path, 3)
    for at in range(3):
        run = store.load(path := history.add(at))
        path.unlink()
        store.add_run(history.store, run | {"date": at})
    with pytest.raises(Refusal, match="make peers"):
        figures.newest(history.store)
    for at, part in [(0, None), (0, "old"), (1, None), (1, "a"), (1, "b"), (2, "alone")]:
        history.add_peers(at, {(f"{part}",): ({}, {}, {})}, part=part)
    tracked, parts = figures.newest(history.store)
    assert tracked["commit"] == history.commits[1]
    assert [each["key"] for each in parts] == [["a"], ["b"]]


def test_only_the_marked_places_are_written():
    page = "a\n<!-- one: written by make docs -->\n{}<!-- end -->\nb\n<!-- end -->\n"
    assert figures.filled(page.format("old\n"), {"one": r"\1"}) == page.format("\n\\1\n\n")
    with pytest.raises(Refusal, match="<!-- two: "):
        figures.filled(page, {"two": ""})
