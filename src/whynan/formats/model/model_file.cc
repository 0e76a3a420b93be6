#include "whynan/formats/model/model_file.h"

#include <fmt/core.h>

#include "whynan/base/paths.h"
#include "whynan/base/words.h"
#include "whynan/formats/model/fields.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/tf_graph/tf_graph.h"
#include "whynan/graph/strip.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;
using Format = ModelFile::Format;

// No protobuf library reads more.
constexpr size_t kMaxMessageBytes = (size_t{1} << 31U) - 1;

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

// As with cp, what is made from a private model is private.
fs::perms mode_of_copy(const fs::path& file) {
  return (fs::status(file).permissions() & kOrdinaryFile) | kPrivateFile;
}

// With folders of its own making, since those of the input may be read-only.
void copy_tree(const fs::path& from, const fs::path& to) {
  if (!fs::is_directory(from)) {
    fs::copy_file(from, to);
    return;
  }
  make_private_folder(to, fs::status(from).permissions() | fs::perms::owner_all);
  for (const fs::directory_entry& entry : fs::directory_iterator(from))
    copy_tree(entry, to / entry.path().filename());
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
  if (pieces.size() > kMaxMessageBytes) {
    throw Error(fmt::format("{}: the result would pass protobuf's limit of 2 GB; select fewer tensors{}",
                            file_.string(), is_onnx() ? ", or save the weights as external data" : ""));
  }
  pieces.append_to(file, *mapped_);
  if (!as_text) return;
  const MappedFile text(schema_.to_text(message_type(format_), file));
  fs::resize_file(file, 0);
  append_or_throw(file, {text.bytes()});
}

bool ModelFile::is_such_result(const fs::path& file, Result result) const try {
  const ModelFile other(file, schema_);
  // Instrumenting gives a plain copy if no tensor is selected.
  return other.format_ == format_ && (result == Result::kStripped || graph::has_debug_nodes(other.graph_) ||
                                      other.mapped_->bytes() == mapped_->bytes());
} catch (const Error&) {
  return false;
}

void ModelFile::choose_file(const fs::path& out, Result result, std::vector<fs::path> inputs) {
  inputs.push_back(file_);
  for (const std::string& location : data_files_) {
    inputs.push_back(file_.parent_path() / location);
    inputs.push_back(out.parent_path() / location);
  }
  out_file_.emplace(
      out, OutputFile::Rules{
               .kind = fmt::format("{} {}", result == Result::kInstrumented ? "an instrumented" : "another",
                                   is_onnx() ? "ONNX model" : message_type(format_)),
               .is_of_kind = [this, result](const fs::path& file) { return is_such_result(file, result); },
               .inputs = std::move(inputs),
               .makes_folders = true,
               .mode = mode_of_copy(file_)});
  if (out_file_->is_stream()) return;
  for (const std::string& location : data_files_) {
    const fs::path from = file_.parent_path() / location;
    const fs::path to = out.parent_path() / location;
    if (fs::is_regular_file(to) && (is_same_file(from, to) || have_same_content(from, to))) continue;
    data_copies_.try_emplace(
        from, to,
        OutputFile::Rules{
            .kind = "the model's external data",
            .is_of_kind = [from](const fs::path& other) { return have_same_content(from, other); },
            .makes_folders = true});
  }
}

void ModelFile::choose_output(const fs::path& out, Result result, std::vector<fs::path> other_inputs) try {
  if (folder_.empty()) return choose_file(out, result, std::move(other_inputs));
  if (is_within(out, folder_)) refuse_to_write(out, "it is in the input, which is never changed");
  const bool is_private = (fs::status(folder_).permissions() &
                           (fs::perms::group_exec | fs::perms::others_exec)) == fs::perms::none;
  out_folder_.emplace(out, OutputFolder::Rules{.why_empty = "; a SavedModel needs a new or empty folder",
                                               .is_private = is_private});
} catch (const fs::filesystem_error& error) {
  refuse_to_write(out, error.code().message());
}

void ModelFile::save_folder() const try {
  const fs::path draft = out_folder_->draft();
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    // The fingerprint is that of the other graph.
    const fs::path name = entry.path().filename();
    if (name.stem() != "saved_model" && name != "fingerprint.pb") copy_tree(entry, draft / name);
  }
  write_new_file(draft / file_.filename(), {}, mode_of_copy(file_));
  write_message(draft / file_.filename(), is_text(file_));
  out_folder_->publish();
} catch (const fs::filesystem_error& error) {
  throw WriteError(fmt::format("{}: cannot be copied: {}", error.path1().string(), error.code().message()));
}

void ModelFile::save_file() const {
  std::vector<fs::path> copied;
  try {
    out_file_->write_with([&](const fs::path& draft) {
      write_message(draft, !is_onnx() && is_text(out_file_->path()));
      for (const auto& entry : data_copies_) {
        const OutputFile& copy = entry.second;
        copy.write_with([&](const fs::path& to) {
          fs::copy_file(entry.first, to, fs::copy_options::overwrite_existing);
        });
        copied.push_back(copy.path());
      }
    });
  } catch (const Error&) {
    for (std::error_code ignored; const fs::path& file : copied) fs::remove(file, ignored);
    throw;
  }
}

void ModelFile::save() const { out_folder_ ? save_folder() : save_file(); }

}  // namespace whynan
