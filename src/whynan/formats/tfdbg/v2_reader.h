#pragma once

#include "whynan/base/record_file.h"
#include "whynan/formats/tfdbg/v2_records.h"

namespace whynan::tfdbg {

struct FileSet {
  std::string prefix;  // of its six paths
  Metadata metadata;

  [[nodiscard]] std::string path(SetFile file) const {
    return prefix + std::string(kSuffixes[static_cast<size_t>(file)]);
  }
};

// The sets in a folder, or those of the same run as one file of a set; the oldest first. None if it is no
// dump.
std::vector<FileSet> find_file_sets(const std::filesystem::path& path);

// Reads one set: its definitions at once, and its executions and traces as streams. Each file is read up to
// its first damage. Text and tensors that a record borrows live as long as the reader.
class V2Reader {
 public:
  explicit V2Reader(const FileSet& set);

  std::vector<SourceFile> source_files;
  std::vector<StackFrame> stack_frames;
  std::vector<DebuggedDevice> devices;
  std::vector<DebuggedGraph> graphs;

  bool next(GraphOp& record) { return next_in(SetFile::kGraphs, record); }
  bool next(Execution& record) { return next_in(SetFile::kExecution, record); }
  bool next(BriefExecution& record) { return next_in(SetFile::kExecution, record); }
  bool next(GraphTrace& record) { return next_in(SetFile::kTraces, record); }

  // For a reader of the records that finds the last one of `file` unusable.
  void reject(SetFile file, std::string_view reason) { files_[static_cast<size_t>(file)].stop(reason); }
  // What has been met so far.
  [[nodiscard]] const std::optional<Damage>& damage(SetFile file) const {
    return files_[static_cast<size_t>(file)].damage();
  }

 private:
  template <class Record>
  bool next_in(SetFile file, Record& record) {
    bool found = false;
    const auto read = [&](std::string_view event) { found = decode(event, record); };
    while (files_[static_cast<size_t>(file)].next(read)) {
      if (found) return true;
    }
    return false;
  }

  std::vector<RecordFile> files_;
};

}  // namespace whynan::tfdbg
