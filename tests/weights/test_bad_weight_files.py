"""Weight files that are damaged, or past a limit."""

import io
import json
import random
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from harness import CAPPED, reporting
from weight_files import FORMATS, write

pytestmark = pytest.mark.xdist_group("weight formats")

ARRAYS = {"first": np.arange(1, 65, dtype="f").reshape(8, 8), "second": np.ones(64, "e")}


def assert_refused(name, cause):
    """The folder `bad` gives one clear error, and the sound file beside it is scanned."""
    np.save("bad/sound.npy", ARRAYS["first"])
    outcome = reporting("scan", "bad", under=CAPPED)
    (error,) = outcome.report["errors"]
    assert name in error and cause in error and cause in " ".join((outcome.stdout + outcome.stderr).split())
    assert (outcome.status, outcome.report["verdict"]) == (2, "unchecked")
    assert "sound" in [row["name"] for row in outcome.report["tensors"]]


def safetensors(header, size=16):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def entry(shape=(4,), offsets=(0, 16), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def npy(descr="<f4", shape=(4,), padding=0):
    header = (str({"descr": descr, "fortran_order": False, "shape": shape}) + " " * padding).encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header + bytes(16)


def gguf(*tensors, metadata=b"", count=None):
    """Each tensor is (length, type, offset)."""
    head = b"GGUF" + struct.pack("<IQQ", 3, count or len(tensors), bool(metadata)) + metadata
    for at, fields in enumerate(tensors):
        head += struct.pack("<QcIQIQ", 1, b"%d" % at, 1, *fields)
    return head + bytes(256)


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def with_pickle(content, edit):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped({**members, "archive/data.pkl": edit(members["archive/data.pkl"])})


def torch_with(old, new):
    """A file of 77 floats, with its pickle edited."""
    return with_pickle(saved({"w": torch.ones(77)}), lambda code: code.replace(old, new))


def pickled(code):
    return zipped({"a/data.pkl": b"\x80\2" + code + b"."})


def in_directory(archive, offset, number):
    """Changes a field of the last member's entry."""
    at = archive.rindex(b"PK\1\2") + offset
    return archive[:at] + struct.pack("<I", number) + archive[at + 4 :]


def index(shard):
    return json.dumps({"weight_map": {"first": shard}}).encode()


def onnx_with(dims=(4,), data_type=1, **external):
    tensor = onnx.TensorProto(name="w", dims=dims, data_type=data_type)
    if external:
        tensor.data_location = tensor.EXTERNAL
        for key, value in external.items():
            tensor.external_data.add(key=key, value=str(value))
    else:
        tensor.raw_data = bytes(16)
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor])).SerializeToString()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"
SHAPE = b"KM\x85"  # (77,)
DEFLATED = zipped({"w.npy": npy()}, zipfile.ZIP_DEFLATED)
TWINS = zipped({"a.npy": npy(), "b.npy": npy()})
NESTED_ARRAYS = struct.pack("<QcI", 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 100
# The file's name, words of the cause, and the content.
CONTENTS = [
    ("a.safetensors", "Git LFS pointer", POINTER),
    ("pytorch_model.bin", "Git LFS pointer", POINTER),
    ("a.gguf", "error page", b"<!DOCTYPE html><html>"),
    ("a.pt", "is empty", b""),
    ("a.safetensors", "overlap", safetensors({"a": entry(), "b": entry([2], [8, 16])})),
    ("a.safetensors", "out of range", safetensors({"a": entry(offsets=[2**62, 2**62 + 16])})),
    ("a.safetensors", "end before they begin", safetensors({"a": entry(offsets=[16, 0])})),
    ("a.safetensors", "overflows", safetensors({"a": entry([2**32, 2**32])})),
    ("a.safetensors", "negative", safetensors({"a": entry([-4])})),
    ("a.safetensors", "need 20 bytes", safetensors({"a": entry([5])})),
    ("a.safetensors", "unknown dtype F99", safetensors({"a": entry(dtype="F99")})),
    ("a.safetensors", "belong to no tensor", safetensors({"a": entry()}, 20)),
    ("a.safetensors", "not valid JSON", safetensors('{"a": ')),
    ("a.safetensors", "limit of 32 levels", safetensors('{"__metadata__":' + "[" * 100_000)),
    ("a.safetensors", "limit of 64 axes", safetensors({"a": entry([1] * 65)})),
    ("a.safetensors", "limit of 100000000", struct.pack("<Q", 2**40) + b'{"a"'),
    ("a.safetensors.index.json", "gone.safetensors is missing", index("gone.safetensors")),
    ("a.safetensors.index.json", "outside its folder", index("../outside/a.safetensors")),
    ("a.safetensors.index.json", "outside its folder", index("/no/such/folder/a.safetensors")),
    ("a.safetensors.index.json", "not valid JSON", index("a")[:-3]),
    ("a.npy", "overflows", npy(shape=(2**40, 2**40))),
    ("a.npy", "unknown dtype <q7", npy("<q7")),
    ("a.npy", "limit of 1048576", npy(padding=1 << 20)),
    ("a.npz", "limit of 1032 times", in_directory(DEFLATED, 24, 2**31)),
    ("a.npz", "checksum", in_directory(DEFLATED, 16, 1)),
    ("a.npz", "overlap", in_directory(TWINS, 42, 0)),
    ("a.npz", "out of range", in_directory(TWINS, 42, 2**30)),
    ("a.npz", "only deflate", zipped({"w.npy": npy()}, zipfile.ZIP_BZIP2)),
    ("a.pt", "non-zip format", saved(torch.ones(2), _use_new_zipfile_serialization=False)),
    ("a.pt", "plain pickle", b"\x80\2}."),
    ("a.pt", "out of range", torch_with(SHAPE, b"KN\x85")),
    ("a.pt", "overflows", torch_with(SHAPE, b"\x8a\x08" + struct.pack("<q", 2**62) + b"\x85")),
    ("a.pt", "unknown dtype OtherStorage", torch_with(b"FloatStorage", b"OtherStorage")),
    ("a.pt", "missing from the archive", torch_with(b"X\1\0\0\x000", b"X\4\0\0\0../0")),
    ("a.pt", "limit of 256 times", saved([torch.ones(1 << 18)] * 1400)),
    ("a.pt", "limit of 1000 levels", pickled(b"]" + b"\x85" * 100_000)),
    ("a.pt", "memo index", pickled(b"]r\xff\xff\xff\x7f")),
    ("a.gguf", "overlap", gguf((16, 0, 0), (16, 0, 32))),
    ("a.gguf", "out of range", gguf((16, 0, 2**63))),
    ("a.gguf", "overflows", gguf((2**62, 0, 0))),
    ("a.gguf", "unknown dtype 999", gguf((16, 999, 0))),
    ("a.gguf", "limit of 500000 tensors", gguf(count=2**60)),
    ("a.gguf", "limit of 16 levels", gguf(metadata=NESTED_ARRAYS)),
    ("a-00001-of-00002.gguf", "shard of 2 is missing", gguf((16, 0, 0))),
    ("a.onnx", "overflows", onnx_with([2**40, 2**40])),
    ("a.onnx", "unknown dtype 99", onnx_with(data_type=99)),
    ("a.onnx", "gone.data is missing", onnx_with(location="gone.data")),
    ("a.onnx", "out of range", onnx_with(location="a.onnx", offset=2**40)),
    ("a.onnx", "outside its folder", onnx_with(location="../outside/a.safetensors")),
]


@pytest.mark.parametrize(("name", "cause", "content"), CONTENTS, ids=[" ".join(c[:2]) for c in CONTENTS])
def test_the_error_names_the_file_and_the_cause(name, cause, content):
    write("safetensors", ARRAYS, "outside")
    Path("bad").mkdir()
    Path("bad", name).write_bytes(content)
    assert_refused(name.replace("00001", "00002"), cause)


def largest_file(folder):
    return max(Path(folder).iterdir(), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("form", FORMATS)
def test_a_cut_download(form):
    write(form, ARRAYS, "bad")
    file = largest_file("bad")
    file.write_bytes(file.read_bytes()[:-70])
    assert_refused(file.name, "cut short")


@pytest.mark.parametrize("form", ["safetensors-shards", "torch-shards", "tensorflow", "onnx-external"])
def test_a_missing_part(form):
    named = write(form, ARRAYS, "bad")
    part = next(file for file in Path("bad").iterdir() if file != named)
    part.unlink()
    assert_refused(part.name, "missing")


def test_a_shard_that_lacks_a_promised_key():
    write("safetensors", {"second": ARRAYS["second"]}, "bad")
    Path("bad/a.safetensors.index.json").write_bytes(index("a.safetensors"))
    assert_refused("a.safetensors.index.json", "missing from its shard")


def test_a_flipped_bit_in_a_tensorflow_checkpoint():
    write("tensorflow", ARRAYS, "bad")
    data = largest_file("bad")
    data.write_bytes(b"\1" + data.read_bytes()[1:])
    assert_refused(data.name, "checksum")


@pytest.mark.parametrize("location", ["file", "folder/a.safetensors"])
def test_a_link_does_not_lead_external_data_out_of_its_folder(location):
    write("safetensors", ARRAYS, "blobs")
    Path("bad").mkdir()
    Path("bad/a.onnx").write_bytes(onnx_with(location=location))
    Path("bad", Path(location).parts[0]).symlink_to(
        "../blobs" if "/" in location else "../blobs/a.safetensors"
    )
    report = reporting("scan", "bad/a.onnx").report
    assert "outside its folder" in report["errors"][0] and not report["tensors"]


def test_a_link_to_nothing():
    Path("bad").mkdir()
    Path("bad/model.safetensors").symlink_to("../blobs/gone")
    assert_refused("model.safetensors", "No such file")


def test_a_pickle_that_doubles_at_each_level_ends():
    value = [torch.ones(2)]
    for _ in range(100):
        value = [value, value]
    torch.save(value, "a.pt")
    report = reporting("scan", "a.pt").report
    assert report["verdict"] == "healthy" and len(report["tensors"]) < 100


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(content))
        words = [
            b"\xff" * 8,
            b"\xff\xff\xff\x7f",
            bytes(4),
            b"9" * 19,
            chance.randbytes(1),
            chance.randbytes(1),
        ]
        word = chance.choice(words)
        content[at : at + chance.choice([len(word)] * 6 + [0, 9])] = word
    return bytes(content)


@pytest.mark.parametrize("form", [*FORMATS, "pickle"])
def test_mutations_give_a_report(form):
    chance = random.Random(form)
    named = write(form.replace("pickle", "torch"), {key: a[:2] for key, a in ARRAYS.items()}, "mutants")
    sound = named.read_bytes()
    if form == "pickle":
        views = {
            "a": [torch.ones(3, 2).T, np.ones(2)],
            "b": torch.nn.Linear(1, 1),
            "c": torch.eye(2).to_sparse(),
        }
        sound = saved(views)
    paths = [named.with_name(f"{number}-{named.name}") for number in range(200)]
    for path in paths:
        if form == "pickle":
            path.write_bytes(with_pickle(sound, lambda code: mutated(code, chance)))
        else:
            path.write_bytes(mutated(sound, chance))
        if form == "tensorflow":
            data = ".data-00000-of-00001"
            shutil.copy(named.with_suffix(data), path.with_suffix(data))
    outcome = reporting("scan", *paths)
    assert outcome.status in (1, 2) and outcome.report["errors"]
    assert all(error.startswith("mutants/") for error in outcome.report["errors"])
