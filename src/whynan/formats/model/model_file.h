#pragma once

#include <map>
#include <set>

#include "whynan/base/error.h"
#include "whynan/base/output.h"
#include "whynan/graph/graph.h"

namespace whynan {

// What only a Python library can do. Each returns a file that lasts as long as this, or throws Error.
class TensorFlowSchema {
 public:
  virtual ~TensorFlowSchema() = default;
  virtual std::filesystem::path op_list() = 0;
  virtual std::filesystem::path to_binary(std::string_view message_type,
                                          const std::filesystem::path& text) = 0;
  virtual std::filesystem::path to_text(std::string_view message_type,
                                        const std::filesystem::path& binary) = 0;
};

// A GraphDef, a SavedModel or an ONNX model on disk. All of it throws Error, with the name of the file.
class ModelFile {
 public:
  enum class Format : uint8_t { kGraphDef, kSavedModel, kOnnx };
  enum class Result : uint8_t { kInstrumented, kStripped };

  ModelFile(std::filesystem::path path, TensorFlowSchema& schema);

  [[nodiscard]] bool is_onnx() const { return format_ == Format::kOnnx; }
  graph::Graph& graph() { return graph_; }
  // Finds each node's outputs, and whether it has state.
  void learn_ops();

  // Call this before the work: it refuses a path that save() could not or must not write.
  void choose_output(const std::filesystem::path& out, Result result,
                     std::vector<std::filesystem::path> other_inputs = {});
  // With the variables, assets or external data. Nothing appears unless all does.
  void save() const;

  // Puts the file's name before an Error from `work`.
  template <class Work>
  auto naming_file(Work work) const;

 private:
  void write_message(const std::filesystem::path& file, bool as_text) const;
  [[nodiscard]] bool is_such_result(const std::filesystem::path& file, Result result) const;
  void choose_file(const std::filesystem::path& out, Result result,
                   std::vector<std::filesystem::path> inputs);
  void save_folder() const;
  void save_file() const;

  TensorFlowSchema& schema_;
  std::filesystem::path file_;
  std::filesystem::path folder_;  // of a SavedModel that has one
  std::optional<MappedFile> mapped_;
  std::optional<MappedFile> op_list_;
  Format format_ = Format::kGraphDef;
  graph::Graph graph_;
  std::set<std::string> data_files_;
  std::optional<OutputFolder> out_folder_;
  std::optional<OutputFile> out_file_;
  std::map<std::filesystem::path, OutputFile> data_copies_;  // by the file that each is a copy of
};

template <class Work>
auto ModelFile::naming_file(Work work) const try {
  return work();
} catch (const Error& error) {
  throw Error(file_.string() + ": " + error.what());
}

}  // namespace whynan
