"""Brings the state tree of an older save up to today's format. The files themselves are never rewritten."""

import json
from typing import Any

Tree = dict[str, Any]


def to_present_format(tree: Tree, version: int) -> Tree:
    for migrate in (_from_format_1, _from_format_2, _from_format_3)[version - 1 :]:
        tree = migrate(tree)
    return tree


def _from_format_3(tree: Tree) -> Tree:
    """Format 3 had no stages, splits or carries, and noted by its step where the best began to be judged."""
    tree["stage"] = {"settings": {}, "first step": 0}
    tree["batch form"], tree["classes"], tree["progress"]["opening"] = [], [], False
    tree["best"]["since"] = sum(record["step"] <= tree["best"]["since"] for record in tree["history"])
    for name, part in tree.items():
        if name.startswith("schedule:") and "bases" in part:
            part["origin"] = [0, 0, 0]
    for process in tree["processes"]:
        process["plan"] |= {"device": "cpu", "inexact": ""}
        tally = process.pop("validation tally", None)
        process |= {"validation tallies": {} if tally is None else {"": tally}, "carries": {}}
    return tree


def _from_format_2(tree: Tree) -> Tree:
    for process in tree["processes"]:
        process["plan"] = _plan(process["plan"])
    return tree


def _plan(plan: Tree) -> Tree:
    """Format 2 had no traced tier. Unless the run was compiled or a graph was dropped, the rule decides anew."""
    is_dropped, is_open = plan.get("dropped", False), plan["mode"] == "auto" and not plan["compiled"]
    memory = {phase: {key: kept[key] for key in kept.keys() - {"cost"}} for phase, kept in plan["memory"].items()}
    return {
        "tier": "native" if plan["compiled"] else "eager",
        "reason": plan["reason"],
        "mode": None if is_open and not is_dropped else plan["mode"],
        "settled": plan["settled"],
        "native_from": None,
        "highest": "eager" if is_dropped else "native",
        "failure": "a graph was dropped" if is_dropped else "",
        "refusal": "",
        "memory": memory,
    }


def _from_format_1(tree: Tree) -> Tree:
    job, best, progress = tree["job"], tree["best"], tree["progress"]
    stages = [stage | {"format": 1} for stage in job["stages"]]
    tree["job"] = {"settings": job["settings"], "since": job["since"], "stage": stages[-1] if stages else {}}
    tree["job"] |= {"headings": {}, "baselines": []}
    tree["fits"] = list(map(json.dumps, _fits(stages, job["starts"], tree["history"])))
    if (used := tree["modes"]) is not None:
        tree["modes"] = {"used": used, "arrived": used, "woken": [False] * len(used)}
    best["rest"], best["displaced"] = None, best["displaced"] and (*best["displaced"], None)
    for name in [name for name in tree if name.startswith("hook:MovingAverage#")]:
        tree[name] = {"average": tree[name], "steps": progress["step"]}
    for name in [name for name in tree if name.startswith("optimizer:")]:
        tree[name] |= {"attributes": {}, "inner": {}}
    for process in tree["processes"]:
        process["data"] = process["data"] and process["data"] | {"restart": 0}
        process["tally"] = _tally(process["tally"])
    return tree


def _fits(stages: list[Tree], starts: list[list[int]], history: list[Tree]) -> list[Tree]:
    """Format 1 noted each stage with the number of its fit and where it began. No fit's end was kept."""
    fits: list[Tree] = []
    for stage, (number, epoch, step) in zip(stages, starts):
        if fits and number < len(fits):  # a later run of the script went on with the last fit
            fits[-1]["stage"] = stage
            continue
        if fits:
            records = sum(record["step"] <= step for record in history)
            fits[-1]["end"] = {"epoch": epoch, "step": step, "records": records, "closing": None, "best": None}
            fits[-1]["end"] |= {"groups": {}, "save": None, "broken_off": False}
        fits.append({"stage": stage, "edits": None})
    return fits


def _tally(tally: Tree) -> Tree:
    """Format 1 summed single scores both as logits and as probabilities, and numbered torchmetrics' objects."""
    sums = dict(tally["sums"])
    for key in [key for key in sums if key.startswith("probable:")]:
        name, probable = key.removeprefix("probable:"), sums.pop(key)
        if not sums.pop(f"outside:{name}"):
            sums[f"metric:{name}"] = probable
    by_place: dict[int, Tree] = {}
    for path, state in tally["objects"].items():
        place, _, part = path.partition(".")
        by_place.setdefault(int(place), {})[part] = state
    return {"sums": sums, "foreign": {}, "by place": by_place}
