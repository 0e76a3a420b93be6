#include "whynan/formats/weights/recognise.h"

#include "whynan/base/words.h"
#include "whynan/formats/weights/parsers.h"

namespace whynan::weights {
namespace {

using namespace std::string_view_literals;
using Parser = void (*)(Listing&);

void list_zip(Listing& out) {
  const ZipEntries entries = read_zip(out);
  (is_torch_archive(entries) ? list_torch : list_npz)(entries, out);
}

constexpr std::array<std::pair<std::string_view, Parser>, 7> kParserByExtension = {{
    {".safetensors", list_safetensors},
    {".sft", list_safetensors},
    {".npy", list_npy},
    {".npz", list_zip},
    {".gguf", list_gguf},
    {".onnx", list_onnx},
    {".index", list_tf_checkpoint},
}};
constexpr std::array kTorchExtensions = {".pt"sv, ".pth"sv, ".ckpt"sv, ".ptl"sv};
constexpr std::array kDoubtfulExtensions = {".bin"sv, ".pkl"sv, ".pickle"sv, ".tar"sv, ".weights"sv};
constexpr std::array kOtherExtensions = {
    ".h5"sv,        ".hdf5"sv,      ".keras"sv,      ".msgpack"sv, ".tflite"sv, ".pb"sv,    ".ot"sv,
    ".mlmodel"sv,   ".pt2"sv,       ".pte"sv,        ".ort"sv,     ".ggml"sv,   ".nemo"sv,  ".distcp"sv,
    ".engine"sv,    ".pdparams"sv,  ".caffemodel"sv, ".joblib"sv,  ".params"sv, ".ocdbt"sv, ".plan"sv,
    ".llamafile"sv, ".pdiparams"sv, ".onnx_data"sv,  ".mar"sv,     ".dlc"sv};

bool is_among(const auto& list, std::string_view text) { return std::ranges::find(list, text) != list.end(); }

std::string extension_of(const std::filesystem::path& path) {
  // PyTorch's examples name their checkpoints .pth.tar, though they are no tar files.
  std::string extension = path.extension();
  if (extension == ".tar" && is_among(kTorchExtensions, path.stem().extension().native()))
    extension = path.stem().extension();
  return lowered(extension);
}

Parser parser_by_name(const std::filesystem::path& path) {
  if (path.filename() == "saved_model.pb") return list_tf_constants;
  const std::string extension = extension_of(path);
  for (const auto& [known, parser] : kParserByExtension) {
    if (extension == known) return parser;
  }
  return nullptr;
}

bool is_safetensors(std::string_view bytes) {
  return bytes.size() > 9 && bytes.substr(4, 5) == "\0\0\0\0{"sv &&
         bytes.substr(9).find_first_of("\"} \n") == 0;
}

Parser parser_by_content(std::string_view bytes) {
  if (is_safetensors(bytes)) return list_safetensors;
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("PK\x05\x06")) return list_zip;
  if (bytes.starts_with("\x93NUMPY")) return list_npy;
  if (bytes.starts_with("GGUF")) return list_gguf;
  if (is_tf_index(bytes)) return list_tf_checkpoint;
  return is_onnx(bytes) ? list_onnx : nullptr;
}

// It starts with a pickled magic number.
bool is_old_torch_file(std::string_view bytes) {
  return bytes.starts_with('\x80') &&
         bytes.substr(0, 32).find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") !=
             std::string_view::npos;
}

// As an old training_args.bin is. A tensor's pickle names the class of its storage.
bool is_old_torch_file_without_tensors(std::string_view bytes) {
  constexpr size_t kMaxBytes = size_t{1} << 20U;
  return is_old_torch_file(bytes) && bytes.size() < kMaxBytes && bytes.ends_with('.') &&
         bytes.find("Storage") == std::string_view::npos && bytes.find("numpy") == std::string_view::npos;
}

}  // namespace

Promise promise_of(const std::filesystem::path& path) {
  const std::string name = path.filename();
  const std::string extension = extension_of(path);
  if (extension == ".json") {
    const size_t index = name.find(".index.");  // a variant, such as fp16, may follow it
    const bool is_index =
        index != std::string::npos && promise_of(name.substr(0, index)) != Promise::kOtherFormat;
    return is_index ? Promise::kShardIndex : Promise::kNothing;
  }
  if (extension == ".index") return Promise::kNothing;  // its content, or its data shard, will tell
  if (is_among(kDoubtfulExtensions, extension)) return Promise::kMaybeWeights;
  if (parser_by_name(path) != nullptr || is_among(kTorchExtensions, extension)) return Promise::kWeights;
  if (extension.starts_with(".data-") && extension.find("-of-") != std::string::npos) return Promise::kTfData;
  return is_among(kOtherExtensions, extension) ? Promise::kOtherFormat : Promise::kNothing;
}

bool looks_like_weights(const std::filesystem::path& path) {
  Listing file(std::make_shared<Source>(Source{path}));
  const Parser parser = parser_by_content(file.bytes());
  if (parser != list_zip) return parser != nullptr || is_old_torch_file(file.bytes());
  try {
    const ZipEntries entries = read_zip(file);
    return is_torch_archive(entries) || (!entries.empty() && std::ranges::all_of(entries, is_npy_member));
  } catch (const Error&) {
    const std::string_view first_header = file.bytes().substr(0, 512);
    return first_header.find("data.pkl") != std::string_view::npos;
  }
}

std::optional<std::string> why_unusable(std::string_view bytes) {
  if (bytes.empty()) return "it is empty, as after a download that failed";
  if (bytes.starts_with("version https://git-lfs"))
    return "a Git LFS pointer, not the weights; fetch them with `git lfs pull`";
  if (is_old_torch_file(bytes)) {
    return "PyTorch's old (legacy) non-zip format, from before 1.6; load it and save it again with "
           "torch.save";
  }
  const std::string_view start = bytes.substr(0, 64);
  const std::string_view text = start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  for (const std::string_view tag : {"<!DOCTYPE", "<!doctype", "<html", "<HTML", "<?xml"}) {
    if (text.starts_with(tag))
      return "an HTML or XML page, not weights; the download probably gave an error page";
  }
  return std::nullopt;
}

void list_file(Listing& out) {
  if (const Parser parser = parser_by_content(out.bytes())) return parser(out);
  if (is_old_torch_file_without_tensors(out.bytes())) return;
  if (const auto cause = why_unusable(out.bytes())) throw Error(*cause);
  if (const Parser parser = parser_by_name(out.path())) return parser(out);
  if (out.bytes().starts_with('\x80')) throw Error("a plain pickle, not a zip file from torch.save");
  throw Error("not a safetensors, NumPy, PyTorch zip, GGUF, TensorFlow checkpoint or ONNX file");
}

}  // namespace whynan::weights
