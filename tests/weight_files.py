"""Writes a dict of NumPy arrays in each weight format, with the format's own library."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import onnx
import safetensors.torch
import tensorflow as tf
import torch

FLOATS = ["float16", "float32", "float64"]
NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
SIGNED = ["int8", "int16", "int32", "int64"]
NUMPYS = [*FLOATS, *SIGNED, "uint8", "uint16", "uint32", "uint64", "bool", "complex64"]


def typed(values, name):
    return np.asarray(values).astype(getattr(ml_dtypes, name, name))


def as_torch(array):
    flat = torch.frombuffer(bytearray(array.tobytes() + bytes(16)), dtype=torch.uint8)[: array.nbytes]
    return flat.clone().view(getattr(torch, array.dtype.name)).reshape(array.shape)


def write_safetensors(arrays, path):
    safetensors.torch.save_file({key: as_torch(array) for key, array in arrays.items()}, path, {"a": "b"})


def write_torch(arrays, path, **options):
    torch.save({key: as_torch(array) for key, array in arrays.items()}, path, **options)


def write_shards(arrays, index, write=write_safetensors):
    stem, extension = Path(index).name.split(".")[:2]
    shards = {key: f"{stem}-0000{at % 2 + 1}-of-00002.{extension}" for at, key in enumerate(arrays)}
    for shard in set(shards.values()):
        write({key: arrays[key] for key in arrays if shards[key] == shard}, Path(index).with_name(shard))
    Path(index).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": shards}))


def write_npz(arrays, path, save=np.savez, order="C", byte_order="="):
    save(path, **{key: a.astype(a.dtype.newbyteorder(byte_order), order=order) for key, a in arrays.items()})


def write_gguf(arrays, path, types=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(64)
    writer.add_array("tokens", ["a", "bc"])
    writer.add_array("nested", [[1, 2], [3]])
    for key, array in arrays.items():
        if array.dtype.name == "bfloat16":
            writer.add_tensor(key, array.view(np.uint16), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(key, array.copy(), raw_dtype=(types or {}).get(key))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tf(arrays, index):
    tf.raw_ops.SaveV2(
        prefix=str(Path(index).with_suffix("")),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=[tf.constant(array) for array in arrays.values()],
    )


def onnx_model(initializers, nodes=(), **parts):
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], initializers, **parts))


def write_onnx(arrays, path, **options):
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()]
    onnx.save(onnx_model(tensors), path, **options)


def write_onnx_lists(arrays, path):
    tensors = [
        onnx.helper.make_tensor(key, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape, a.flatten())
        for key, a in arrays.items()
    ]
    onnx.save(onnx_model(tensors), path)


EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}
MOST = [*NUMPYS, "bfloat16", *NARROW]
# The file to name, its writer and that writer's options, and the types that it can hold.
FORMATS = {
    "safetensors": ("a.safetensors", write_safetensors, {}, MOST),
    "safetensors-shards": ("model.safetensors.index.json", write_shards, {}, FLOATS),
    "torch": ("a.pt", write_torch, {}, [*MOST, "complex128"]),
    "torch-protocol-5": ("a.pth.tar", write_torch, {"pickle_protocol": 5}, FLOATS),
    "torch-without-extension": ("best", write_torch, {}, FLOATS),
    "torch-shards": ("pytorch_model.bin.index.json", write_shards, {"write": write_torch}, FLOATS),
    "npz": ("a.npz", write_npz, {}, NUMPYS),
    "npz-compressed": ("a.npz", write_npz, {"save": np.savez_compressed}, NUMPYS),
    "npz-fortran": ("a.npz", write_npz, {"save": np.savez_compressed, "order": "F"}, NUMPYS),
    "npz-big-endian": ("a.npz", write_npz, {"order": "F", "byte_order": ">"}, NUMPYS),
    "gguf": ("a.gguf", write_gguf, {}, [*FLOATS, *SIGNED, "bfloat16"]),
    "gguf-big-endian": ("a.gguf", write_gguf, {"endianess": gguf.GGUFEndian.BIG}, [*FLOATS, *SIGNED]),
    "tensorflow": ("a.index", write_tf, {}, [*NUMPYS, "bfloat16"]),
    "onnx": ("a.onnx", write_onnx, {}, MOST),
    "onnx-lists": ("a.onnx", write_onnx_lists, {}, [*NUMPYS, "bfloat16"]),
    "onnx-external": ("a.onnx", write_onnx, {**EXTERNAL, "location": "a.onnx_data"}, FLOATS),
    "onnx-file-a-tensor": ("a.onnx", write_onnx, {**EXTERNAL, "all_tensors_to_one_file": False}, FLOATS),
}


def write(form, arrays, folder):
    name, writer, options, _ = FORMATS[form]
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer(arrays, Path(folder, name), **options)
    return Path(folder, name)
