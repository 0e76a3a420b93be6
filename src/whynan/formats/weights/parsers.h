#pragma once

#include "whynan/formats/weights/listing.h"
#include "whynan/formats/weights/zip.h"

// One parser a format. Each reads headers only, and throws Error with a cause that follows the file's name.
namespace whynan::weights {

void list_safetensors(Listing& out);
void list_npy(Listing& out);
void list_npz(const ZipEntries& entries, Listing& out);
void list_torch(const ZipEntries& entries, Listing& out);
void list_gguf(Listing& out);
void list_tf_checkpoint(Listing& out);  // from its .index file
void list_tf_constants(Listing& out);   // of a saved_model.pb
void list_onnx(Listing& out);

bool is_torch_archive(const ZipEntries& entries);
inline bool is_npy_member(const ZipEntry& entry) { return entry.name.ends_with(".npy"); }
bool is_tf_index(std::string_view bytes);
bool is_onnx(std::string_view bytes);

// From a Hugging Face index: the keys that it promises in each shard.
std::map<std::string, std::vector<std::string>> read_shard_index(std::string_view json);

// NumPy's spelling, as in "<f4".
struct NumpyType {
  DType dtype = DType::kUnknown;
  bool is_big_endian = false;
  bool holds_no_numbers = false;  // text and dates
  bool is_opaque = false;         // Python objects
};
NumpyType numpy_type(std::string_view code);
Shape fortran_strides(const Shape& shape, DType dtype);

// Integers and floats of under 8 bits have no NaN and no infinity, so they are listed as their bytes.
inline std::string packed_type(std::string_view name) { return "packed " + std::string(name); }

}  // namespace whynan::weights
