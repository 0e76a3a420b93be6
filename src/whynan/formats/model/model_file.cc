#include "whynan/formats/model/model_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include "whynan/base/paths.h"
#include "whynan/base/words.h"
#include "whynan/formats/model/fields.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;
using Format = ModelFile::Format;

// No protobuf library reads more.
constexpr size_t kMostMessageBytes = (size_t{1} << 31U) - 1;

bool is_text(const fs::path& file) {
  return is_one_of(lowered(file.extension()), {".pbtxt", ".txt", ".txtpb", ".textproto", ".prototxt"});
}

std::string_view message_type(Format format) {
  return format == Format::kSavedModel ? "SavedModel" : "GraphDef";
}

Format format_of(std::string_view bytes) try {
  // Field 1 is a node in a GraphDef, and a version in the other two.
  if (!wire::payload_of(bytes, 1).empty()) return Format::kGraphDef;
  if (!wire::payload_of(bytes, 7).empty()) return Format::kOnnx;
  if (wire::number_of(bytes, 1) && !wire::payload_of(wire::payload_of(bytes, 2), 2).empty())
    return Format::kSavedModel;
  throw Error(bytes.empty() ? "it is empty" : "it holds no graph");
} catch (const Error& error) {
  throw Error(fmt::format("not a whole GraphDef, SavedModel or ONNX model ({})", error.what()));
}

// A folder beside the output in which all of it is made first, so that a failure leaves nothing.
class Staging {
 public:
  explicit Staging(const fs::path& out) : path_(out.parent_path() / fmt::format(".whynan-{}", getpid())) {
    make_folders(path_);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// With folders of its own making, since those of the input may be read-only.
void copy_tree(const fs::path& from, const fs::path& to) {
  if (!fs::is_directory(from)) {
    fs::copy_file(from, to);
    return;
  }
  make_folders(to);
  for (const fs::directory_entry& entry : fs::directory_iterator(from))
    copy_tree(entry, to / entry.path().filename());
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

bool have_same_content(const fs::path& a, const fs::path& b) {
  return MappedFile(a).bytes() == MappedFile(b).bytes();
}

}  // namespace

ModelFile::ModelFile(fs::path path, TensorFlowSchema& schema) : schema_(schema), file_(std::move(path)) {
  if (fs::is_directory(file_)) {
    file_ /= fs::exists(file_ / "saved_model.pbtxt") && !fs::exists(file_ / "saved_model.pb")
                 ? "saved_model.pbtxt"
                 : "saved_model.pb";
  }
  const bool is_in_folder = file_.stem() == "saved_model";
  mapped_.emplace(file_);
  if (is_text(file_)) {
    const fs::path binary = schema_.to_binary(is_in_folder ? "SavedModel" : "GraphDef", file_);
    mapped_.emplace(binary);
  }
  const std::string_view bytes = mapped_->bytes();
  naming_file([&] {
    format_ = format_of(bytes);
    graph_ = is_onnx()                        ? onnx::read_model(bytes, data_files_)
             : format_ == Format::kSavedModel ? tf::read_saved_model(bytes)
                                              : tf::read_graph_def(bytes);
    for (const fs::path location : data_files_) {
      if (location.is_absolute() || *(location.lexically_normal() / "").begin() == "..")
        throw Error(fmt::format("its external data {} is outside its folder", location.string()));
      if (!fs::is_regular_file(file_.parent_path() / location))
        throw Error(fmt::format("its external data {} is missing", location.string()));
    }
  });
  if (format_ == Format::kSavedModel && is_in_folder) folder_ = fs::absolute(file_).parent_path();
}

void ModelFile::learn_ops() {
  if (is_onnx()) return naming_file([&] { onnx::infer_types(graph_); });
  std::vector<std::string_view> lists;
  if (format_ == Format::kSavedModel) lists = tf::op_lists_of(mapped_->bytes());
  const auto learn = [&] { return naming_file([&] { return tf::learn_ops(graph_, lists); }); };
  if (!lists.empty() && learn()) return;
  lists.push_back(op_list_.emplace(naming_file([&] { return schema_.op_list(); })).bytes());
  learn();
}

void ModelFile::write_message(const fs::path& file, bool as_text) const {
  Pieces pieces;
  naming_file([&] {
    (is_onnx()                        ? onnx::write_model
     : format_ == Format::kSavedModel ? tf::write_saved_model
                                      : tf::write_graph_def)(mapped_->bytes(), graph_, pieces);
  });
  if (pieces.size() > kMostMessageBytes) {
    throw Error(fmt::format("{}: the result would pass protobuf's limit of 2 GB; select fewer tensors{}",
                            file_.string(), is_onnx() ? ", or save the weights as external data" : ""));
  }
  pieces.append_to(file, *mapped_);
  if (!as_text) return;
  const MappedFile text(schema_.to_text(message_type(format_), file));
  fs::resize_file(file, 0);
  append_or_throw(file, {text.bytes()});
}

void ModelFile::save_folder(const fs::path& out) const {
  if (is_within(out, folder_))
    throw Error(fmt::format("{}: is in the input, which is never changed", out.string()));
  if (fs::exists(out) && !(fs::is_directory(out) && fs::is_empty(out)))
    throw Error(fmt::format("{}: is there already; a SavedModel needs a new or empty folder", out.string()));
  const Staging staging(out);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    // The fingerprint is that of the other graph.
    const fs::path name = entry.path().filename();
    if (name.stem() != "saved_model" && name != "fingerprint.pb") copy_tree(entry, staging.path() / name);
  }
  write_message(staging.path() / file_.filename(), is_text(file_));
  fs::rename(staging.path(), out);
}

void ModelFile::save_file(const fs::path& out) const {
  if (fs::is_directory(out)) throw Error(fmt::format("{}: is a folder; name a file", out.string()));
  std::vector<fs::path> new_data;
  bool is_input = is_same_file(out, file_);
  for (const fs::path location : data_files_) {
    const fs::path from = file_.parent_path() / location;
    const fs::path to = out.parent_path() / location;
    is_input = is_input || is_same_file(out, from) || out.lexically_normal() == to.lexically_normal();
    if (!fs::exists(to)) {
      new_data.push_back(location);
    } else if (!is_same_file(from, to) && !have_same_content(from, to)) {
      throw Error(fmt::format("{}: is there already, and is not the model's external data", to.string()));
    }
  }
  if (is_input) throw Error(fmt::format("{}: is the input, which is never changed", out.string()));
  const Staging staging(out);
  write_message(staging.path() / "model", !is_onnx() && is_text(out));
  for (size_t index = 0; index < new_data.size(); ++index)
    fs::copy_file(file_.parent_path() / new_data[index], staging.path() / std::to_string(index));
  for (size_t index = 0; index < new_data.size(); ++index) {
    const fs::path to = out.parent_path() / new_data[index];
    make_folders(to.parent_path());
    fs::rename(staging.path() / std::to_string(index), to);
  }
  fs::rename(staging.path() / "model", out);
}

void ModelFile::save(const fs::path& out) const try {
  const fs::path target = fs::absolute(out.has_filename() ? out : out.parent_path());
  folder_.empty() ? save_file(target) : save_folder(target);
} catch (const fs::filesystem_error& error) {
  throw WriteError(fmt::format("{}: cannot be written: {}: {}", out.string(), error.path1().string(),
                               error.code().message()));
}

}  // namespace whynan
