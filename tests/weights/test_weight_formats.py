"""Sound weight files, as their own libraries write them."""

import argparse
import collections
import os
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from harness import reporting
from torch import nn
from torch.jit._script import script
from weight_files import FORMATS, onnx_model, typed, write, write_gguf, write_torch

pytestmark = pytest.mark.xdist_group("weight formats")


def scan(*paths):
    outcome = reporting("scan", *paths)
    assert outcome.report["errors"] == []
    return outcome.report


def rows(report):
    return {row["name"]: row for row in report["tensors"]}


def faults(report):
    found = [finding for finding in report["findings"] if finding["severity"] == "fault"]
    return {finding["name"]: finding["birth"]["index"] for finding in found}


def skipped(report):
    return "\n".join(gap["what"] for gap in report["unwatched"])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def with_nan(array, *indices):
    for index in indices:
        array[index] = np.nan
    return array


def assert_as_numpy(report, arrays):
    """The same keys, shapes, statistics and first NaNs."""
    found, first_nans = rows(report), {}
    assert sorted(row["name"] for row in report["tensors"]) == sorted(arrays)
    for key, array in arrays.items():
        if isinstance(array, torch.Tensor):
            array = array.detach().numpy()
        assert (found[key]["dtype"], found[key]["shape"]) == (array.dtype.name, list(array.shape))
        values = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array.astype("d")
        finite = values[np.isfinite(values)].astype("d")
        expected = {"count": values.size, "nan": np.isnan(values).sum(), "zero": (finite == 0).sum()}
        if finite.size:
            expected.update(min=finite.min(), max=finite.max(), mean=finite.mean(), variance=finite.var())
        assert {name: found[key]["health"][name] for name in expected} == pytest.approx(
            expected, rel=1e-5, abs=1e-6
        ), key
        if expected["nan"]:
            first_nans[key] = np.argwhere(array != array)[0].tolist()
    assert faults(report) == first_nans


@pytest.mark.parametrize("form", FORMATS)
def test_every_type_gives_numpys_statistics_and_first_nan(form):
    random = np.random.default_rng(list(form.encode()))
    arrays = {"scalar": np.array(1.5, "f"), "empty": np.zeros((2, 0), "f")}
    for name in FORMATS[form][-1]:
        values = random.normal(size=random.integers(2, 7, random.integers(1, 5))) * 9
        arrays[f"é.{name}"] = typed(abs(values) if name.startswith("u") else values, name)
        if "float" in name or "complex" in name:
            # The second comes first in Fortran's order.
            arrays[f"bad.{name}"] = typed(with_nan(normal(3, 4, 5), (1, 2, 3), (2, 0, 0)), name)
    path = write(form, arrays, "model")
    for given in (path, "model"):
        report = scan(given)
        assert_as_numpy(report, arrays)
        assert (report["verdict"], report["unwatched"]) == ("fault", [])


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f4", "F"), (">f4", "F")])
def test_an_index_is_right_beyond_the_first_piece(dtype, order):
    array = with_nan(np.ones((2, 9 << 20), dtype, order), (1, 9_000_000))
    np.save("long.npy", array)
    assert faults(scan("long.npy")) == {"long": [1, 9_000_000]}


def test_a_large_compressed_array_in_fortran_order():
    array = with_nan(np.ones((4200, 4096), "f", "F"), (4100, 7), (4101, 0))
    archive = zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("w.npy", "w") as member:
        np.save(member, array)
    assert faults(scan("a.npz")) == {"w": [4100, 7]}


def test_npy_versions_and_bfloat16():
    arrays = {f"v{version}": typed(with_nan(normal(4, 3), (version, 1)), "bfloat16") for version in (1, 2, 3)}
    for key, array in arrays.items():
        with open(f"{key}.npy", "wb") as file:
            np.lib.format.write_array(file, array, (int(key[1]), 0))
    assert_as_numpy(scan("."), arrays)


def test_arrays_that_are_not_read_are_listed():
    np.savez("a.npz", w=normal(3), words=np.array(["a"]), objects=np.array([{}], object))
    np.save("records.npy", np.zeros(2, "f,i"))
    report = scan(".")
    assert list(rows(report)) == ["w"]
    assert "a.npz: tensor objects" in skipped(report) and "records.npy" in skipped(report)


def test_torch_views_of_one_storage():
    base = torch.from_numpy(with_nan(normal(6, 8), (4, 2), (3, 5)))
    views = {
        "whole": base,
        "tied": base,
        "transposed": base.T,
        "sound_part": base[:3],
        "stepped": base[1::2, 1::2],
        "column": base[:, 2],
        "expanded": base[4].expand(3, 8),
        "windows": base.flatten().unfold(0, 5, 2),
        "element": base[5, 5],
    }
    torch.save(views, "a.pt")
    assert_as_numpy(scan("a.pt"), views)


def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 2)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    with_nan(model[2][0].weight.data, (1, 2))
    return model, optimizer


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_trainers_checkpoint(protocol):
    model, optimizer = trained()
    with_nan(optimizer.state[model[0].weight]["exp_avg_sq"], (2, 1))
    extras = {
        "rng.1": np.random.RandomState(0).get_state()[1],
        "means": np.asfortranarray(with_nan(normal(3, 2), (1, 1), (2, 0))),
        "callbacks.best": torch.tensor(0.5),
        "args.weights.0": torch.ones(2),
    }
    checkpoint = {
        "epoch": 3,
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "rng": ("MT19937", extras["rng.1"], 2**70, np.float64(1)),
        "means": extras["means"],
        "callbacks": collections.defaultdict(list, best=extras["callbacks.best"], path=Path("a"), seen={1}),
        "args": argparse.Namespace(weights=[extras["args.weights.0"]], dtype=torch.half, raw=b"\xff"),
    }
    checkpoint["itself"] = checkpoint
    torch.save(checkpoint, "last.ckpt", pickle_protocol=protocol)
    expected = extras | {f"state_dict.{key}": value for key, value in model.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        expected |= {f"optimizer_states.0.state.{number}.{key}": value for key, value in state.items()}
    assert_as_numpy(scan("last.ckpt"), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [torch.save, lambda model, path: script(model).save(path)])
def test_a_whole_module_has_the_keys_of_its_state_dict(save):
    model, _ = trained()
    save(model, "model.pt")
    assert_as_numpy(scan("model.pt"), model.state_dict())


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
def test_torchs_other_kinds_of_tensor():
    bad = torch.from_numpy(with_nan(normal(2, 2), (1, 0)))
    marked = nn.Parameter(bad)
    marked.note = "no decay"
    kinds = {"coo": bad.to_sparse(), "csr": bad.to_sparse_csr(), "subclass": bad.as_subclass(Tagged)}
    torch.save({**kinds, "marked": marked, "meta": torch.empty(2, device="meta")}, "kinds.pt")
    torch.save(bad, "bare.pt")
    torch.save({bad: "a tensor as a key"}, "key.pt")
    report = scan(".")
    dense = {key: [1, 0] for key in ("subclass", "marked", "bare")}
    assert faults(report) == {"coo.values": [2], "csr.values": [2], **dense}
    assert "tensor meta" in skipped(report) and "key.pt: no key leads" in skipped(report)


def test_a_torch_file_zipped_again_on_a_big_endian_machine():
    array = with_nan(normal(3, 4), (2, 1))
    write_torch({"w": array.byteswap()}, "little.pt")
    with zipfile.ZipFile("little.pt") as old, zipfile.ZipFile("big.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, "big" if name.endswith("byteorder") else old.read(name))
    assert_as_numpy(scan("big.pt"), {"w": array})


def test_nothing_in_a_pickle_is_run():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"call": MakesAFolder(), "w": torch.ones(2)}, "a.pt")
    assert list(rows(scan("a.pt"))) == ["w"]
    assert not Path("made").exists()


def test_a_gguf_block_is_a_fault_where_the_library_dequantises_it_to_nan():
    """Each pair of bytes in a block is set to a float16 NaN in turn."""
    arrays, types, expected = {}, {}, {}
    for kind in gguf.quants._type_traits:
        size = gguf.GGML_QUANT_SIZES[kind][1]
        if kind.name in ("BF16", "MXFP4", "NVFP4"):
            continue
        blocks = np.full((size // 2 + 1, 2, 2, size // 2), 0x1111, "<u2")
        blocks[np.arange(size // 2), 1, 1, np.arange(size // 2)] = 0xFFFF
        blocks[-1, 1, 1] = 0xFFFF
        for at, array in enumerate(blocks.view("u1").reshape(-1, 2, 2 * size)):
            arrays[f"{kind.name}.{at}"], types[f"{kind.name}.{at}"] = array, kind
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks.view("u1").reshape(len(blocks), -1), kind)
        expected |= {f"{kind.name}.{at}": (1, 1) for at in np.flatnonzero(~np.isfinite(values).all(1))}
    write_gguf(arrays, "a.gguf", types)
    bad_blocks = {
        key: (row, column / gguf.GGML_QUANT_SIZES[types[key]][0])
        for key, (row, column) in faults(scan("a.gguf")).items()
    }
    assert len(expected) > 40 and bad_blocks == expected


def test_gguf_scales_are_those_that_the_library_chose():
    values = normal(4, 64)
    types = {kind: gguf.GGMLQuantizationType[kind] for kind in ("Q8_0", "MXFP4")}
    write_gguf({key: gguf.quantize(values, kind) for key, kind in types.items()}, "a.gguf", types)
    found = rows(scan("a.gguf"))
    assert [(row["dtype"], row["shape"]) for row in found.values()] == [(kind, [4, 64]) for kind in types]
    assert found["Q8_0"]["health"]["max"] == pytest.approx(abs(values).max() / 127, rel=1e-3)
    assert found["MXFP4"]["health"]["max"] == 2 ** (np.floor(np.log2(abs(values).max())) - 2)


def test_a_tensorflow_checkpoint_with_many_keys_and_sliced_variables():
    array = with_nan(normal(200, 6), (150, 4))
    many = {f"{at}/{'long' * 100}": normal(2) for at in range(800)}  # more than one block of the table
    slices = [
        ("rows", "200 6 100,100:-", array[100:]),
        ("rows", "200 6 0,100:-", array[:100]),
        ("columns", "200 6 -:0,3", array[:, :3]),
        ("columns", "200 6 -:3,3", array[:, 3:]),
        ("text", "", "no numbers"),
        *((key, "", value) for key, value in many.items()),
    ]
    names, specs, tensors = zip(*slices, strict=True)
    tf.raw_ops.SaveV2(prefix="ckpt-1", tensor_names=names, shape_and_slices=specs, tensors=tensors)
    expected = {"rows": array, "columns[:,0:3]": array[:, :3], "columns[:,3:6]": array[:, 3:]}
    assert_as_numpy(scan("ckpt-1"), expected | many)


def test_a_saved_model_with_variables_and_constants():
    model = tf.Module()
    model.w = tf.Variable(with_nan(normal(3, 2), (2, 1)))
    captured = tf.constant(with_nan(normal(2), 1))
    inline = with_nan(normal(1, 2), (0, 1))
    model.call = tf.function(lambda x: tf.maximum(x @ model.w + captured, -np.inf) * inline)
    model.call.get_concrete_function(tf.TensorSpec([1, 3]))
    tf.saved_model.save(model, "saved")
    for given in ("saved", "saved/saved_model.pb"):
        report = scan(given)
        assert faults(report)["w/.ATTRIBUTES/VARIABLE_VALUE"] == [2, 1]
        assert (sorted(faults(report).values()), report["unwatched"]) == ([[0, 1], [1], [2, 1]], [])
    Path("saved/variables").rename("elsewhere")
    assert "variables.index is missing" in reporting("scan", "saved").report["errors"][0]


def test_onnx_subgraphs_constants_and_packed_types():
    def tensor(name):
        return onnx.numpy_helper.from_array(with_nan(normal(3), 1), name)

    make = onnx.helper
    branch = make.make_graph([], "branch", [], [], [tensor("inner")])
    nodes = [
        make.make_node("If", ["c"], ["y"], then_branch=branch),
        make.make_node("Constant", [], ["frozen"], value=tensor("")),
        make.make_node("Constant", [], ["fill"], value=onnx.numpy_helper.from_array(np.float32("inf"))),
    ]
    sparse = make.make_sparse_tensor(tensor("sparse"), onnx.numpy_helper.from_array(np.arange(3)), [9])
    packed = onnx.numpy_helper.from_array(typed([1, -2, 3], "int4"), "packed")
    onnx.save(onnx_model([packed], nodes, sparse_initializer=[sparse]), "a.onnx")
    report = scan("a.onnx")
    assert faults(report) == {"inner": [1], "frozen": [1], "sparse": [1]}
    assert rows(report)["packed"]["dtype"] == "packed int4"


def test_a_hugging_face_cache():
    snapshot, blobs = Path("hub/models--a--b/snapshots/abc"), Path("hub/models--a--b/blobs")
    blobs.mkdir(parents=True)
    write("safetensors-shards", {"a": normal(2), "b": normal(3)}, snapshot)
    write("onnx-external", {"c": normal(4)}, snapshot / "onnx")
    torch.save(argparse.Namespace(rate=1), snapshot / "training_args.bin")
    (snapshot / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "not-fetched.bin"}}')
    for name in ("config.json", "tf_model.h5", "flax_model.msgpack", "openvino_model.bin"):
        (snapshot / name).write_text("{}")
    for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(blobs / f"{number:064x}"), file.parent))
    (snapshot / "loop").symlink_to(".")
    for given in (snapshot, "hub"):
        report = scan(given)
        assert (report["verdict"], sorted(row["name"] for row in report["tensors"])) == ("healthy", [*"abc"])
        assert sorted(Path(line.split(":")[0]).name for line in skipped(report).splitlines()) == [
            "flax_model.msgpack",
            "openvino_model.bin",
            "pytorch_model.bin.index.json",
            "tf_model.h5",
        ]


def test_a_folder_with_nothing_readable_is_unchecked():
    Path("model.keras").write_text("weights")
    report = scan(".")
    assert report["verdict"] == "unchecked" and "model.keras" in skipped(report)
