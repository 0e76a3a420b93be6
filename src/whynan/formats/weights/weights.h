#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "whynan/tensor/tensor_view.h"

namespace whynan::weights {

// Takes a run of a tensor's elements: a CPU view in this machine's byte order, which lasts for the call. The
// runs follow each other in row-major order, and `first` counts the elements before this one.
using PieceHandler = std::function<void(const TensorView& piece, int64_t first)>;

struct StoredTensor {
  std::filesystem::path file;  // that holds its values
  std::string key;
  std::string type;  // the name of `dtype`, or that of a quantised format
  DType dtype = DType::kUnknown;
  Shape shape;
  bool is_quantised = false;  // then `read` gives the blocks' scales, whose type is `dtype`
  int64_t bytes = 0;          // in the file
  // Memory does not grow with the tensor. Throws Error for damage that the header did not show.
  // It may be called again, and from any thread. Its messages name the file and the key.
  std::function<void(const PieceHandler&)> read;
  int block_elements = 1;    // how many adjacent elements a bad scale spoils
  bool is_named = true;      // false for a file that is one bare array, whose key is then the file's stem
  bool is_in_graph = false;  // where a single number is a constant of the program's
};

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  std::vector<std::string> errors;   // each names a file that could not be read, and the cause
  std::vector<std::string> skipped;  // likewise, for sound files or arrays of a kind that is not read
};

// Reads the headers of a weight file, of an index with its shards, or of all such in a folder.
Checkpoint open(const std::filesystem::path& path);

// The same for some of the files of one folder, which may be shards, indexes or data of each other.
Checkpoint open_together(const std::vector<std::filesystem::path>& files);

// Whether the path is one for `open`, and no trace or dump.
bool holds_weights(const std::filesystem::path& path);

}  // namespace whynan::weights
