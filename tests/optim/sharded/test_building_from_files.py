"""A model that is streamed from safetensors is bit-equal to one that was loaded whole."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import fp8_distopt as fd
from fp8_distopt.runtime import slabs
from tests.optim.sharded.test_building import (
    CASES,
    MORE_CASES,
    Model,
    assert_same_results,
    init_fn,
    on_meta,
    optimizer_for,
    prepared,
    results,
    split,
    whole,
)
from tests.oracle import assert_same_bits
from tests.tiers import slow

INDEX = "model.safetensors.index.json"


def write_shards(folder, tensors=None):
    """The tied head is left out, as savers do."""
    tensors = tensors or {k: v.contiguous() for k, v in whole().state_dict().items() if k != "head.weight"}
    file_of = {key: f"part {number % 2}.safetensors" for number, key in enumerate(tensors)}
    for name in set(file_of.values()):
        save_file({key: tensors[key] for key in tensors if file_of[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": file_of}, indent=2))
    return tensors


def matches_loaded(folder, cases):
    """The files are FP32 whatever the model is. `init_fn` must set the mask, and change nothing else."""
    for shape, options in map(split, cases):
        model = whole(dtype=shape.get("dtype"))
        tensors = {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}
        model.load_state_dict(tensors, strict=False)
        model = prepared(model, shape.get("recipe"), shape.get("frozen", False))
        torch.manual_seed(0)
        expected = results(model, optimizer_for(model, **options))
        model = on_meta(**shape)
        optimizer = optimizer_for(model, init_from=folder, init_fn=init_fn, **options)
        torch.manual_seed(0)
        assert_same_results(results(model, optimizer), expected)


@pytest.mark.parametrize(("size", "cases"), [(2, CASES), *slow((3, MORE_CASES))])
def test_it_equals_the_model_loaded_whole(ranks, tmp_path, size, cases):
    write_shards(tmp_path)
    ranks.run(size, matches_loaded, folder=tmp_path, cases=cases)


def assert_loads(path, tensors, model=None):
    model = model or on_meta()
    optimizer_for(model, init_from=path, init_fn=init_fn)
    for key, values in tensors.items():
        assert_same_bits(model.state_dict()[key].contiguous(), values.to(model.state_dict()[key].dtype))


def test_each_way_to_name_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_NUMEL", 1024)
    tensors = write_shards(tmp_path)
    assert_loads(str(tmp_path / INDEX), tensors)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_loads(tmp_path, tensors)
    (single := tmp_path / "single").mkdir()
    tensors["head.weight"] = tensors.pop("embedding.weight")  # the other name of the tie
    save_file(
        halves := {k: t.half() if t.is_floating_point() else t for k, t in tensors.items()},
        single / "w.safetensors",
    )
    assert_loads(single, halves)
    assert_loads(single / "w.safetensors", halves, Model())  # a model that has values gets them too


def test_unused_keys_are_reported(tmp_path, caplog):
    tensors = write_shards(tmp_path)
    tensors["position"] = tensors.pop("positions")
    assert_loads(tmp_path, {k: t for k, t in write_shards(tmp_path, tensors).items() if k != "position"})
    assert "no use for 'position'" in caplog.text and "init_fn has set 'positions'" in caplog.text


def damaged_folders(root):
    """Return the folders, each with what its error must say."""
    made = []

    def add(message, change=lambda tensors: None):
        (folder := root / str(len(made))).mkdir()
        change(tensors := write_shards(folder))
        write_shards(folder, tensors)
        made.append((folder, message))
        return folder

    add("no values for 'positions'.*unused keys 'p'", lambda t: t.update(p=t.pop("positions")))
    add(r"'positions' has shape \(9, 64\).*\(64, 9\)", lambda t: t.update(positions=torch.ones(64, 9)))
    add("quantized to F8_E4M3", lambda t: t.update(positions=t["positions"].to(torch.float8_e4m3fn)))
    add("different values for them", lambda t: t.update({"head.weight": t["embedding.weight"] + 1}))
    add("none of the model's tensors", lambda t: t.update({f"module.{k}": t.pop(k) for k in list(t)}))
    add("no values for 'mask'")
    (add("part 1.safetensors' is missing") / "part 1.safetensors").unlink()
    file = add("part 1.safetensors' cannot be read") / "part 1.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    save_file({}, add("in 'part 1.safetensors', which lacks it") / "part 1.safetensors")
    (add("cannot be read as JSON") / INDEX).write_text("{")
    (add('no "weight_map"') / INDEX).write_text("[]")
    (add(f"but no '{INDEX}'") / INDEX).unlink()
    return [*made, (root, "has no safetensors file"), (root / "org" / "model", "snapshot_download")]


def names_the_mistakes(cases):
    model = on_meta("current")
    only_on_rank_0 = cases[5][0] if dist.get_rank() == 0 else cases[-1][0]
    for folder, message in [*cases, (only_on_rank_0, "does not exist")]:
        with pytest.raises(fd.ConfigError, match=message):
            optimizer_for(model, init_from=folder, shard_params=True)
        assert all(param.is_meta for param in model.parameters())


def test_mistakes_are_named_on_all_ranks(ranks, tmp_path):
    ranks.run(2, names_the_mistakes, cases=damaged_folders(tmp_path))


def test_a_packed_weight_is_not_left_to_the_init_function(tmp_path):
    tensors = write_shards(tmp_path)
    tensors["blocks.0.up.qweight"] = tensors.pop("blocks.0.up.weight")[:, :8].int()
    write_shards(tmp_path, tensors)
    with pytest.raises(fd.ConfigError, match=r"up\.qweight.*quantized"):
        optimizer_for(on_meta(), init_from=tmp_path, init_fn=init_fn)
