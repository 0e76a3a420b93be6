#include "whynan/formats/tfdbg/v2_reader.h"

#include <algorithm>
#include <set>

namespace whynan::tfdbg {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> prefix_of(const fs::path& file) {
  const std::string name = file.filename();
  const bool has_suffix =
      std::find(kSuffixes.begin(), kSuffixes.end(), file.extension().string()) != kSuffixes.end();
  if (!has_suffix || !name.starts_with("tfdbg_events")) return std::nullopt;
  return fs::path(file).replace_extension();
}

template <class Record>
void read_all(RecordFile& file, std::vector<Record>& records) {
  const auto add = [&](std::string_view event) {
    if (Record record; decode(event, record)) records.push_back(std::move(record));
  };
  while (file.next(add)) {
  }
}

}  // namespace

std::vector<FileSet> find_file_sets(const fs::path& path) {
  std::error_code error;
  const bool is_file = fs::is_regular_file(path, error);
  const fs::path folder = is_file ? fs::absolute(path).parent_path() : path;
  // By any of its files, so that a set without its metadata is still found.
  std::set<std::string> prefixes;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (const std::optional<std::string> prefix = prefix_of(entry.path())) prefixes.insert(*prefix);
  }
  std::vector<FileSet> sets;
  for (const std::string& prefix : prefixes) {
    FileSet& set = sets.emplace_back(FileSet{prefix});
    RecordFile(set.path(SetFile::kMetadata)).next([&](std::string_view event) {
      decode(event, set.metadata);
    });
  }
  std::stable_sort(sets.begin(), sets.end(), [](const FileSet& a, const FileSet& b) {
    return a.metadata.wall_time < b.metadata.wall_time;
  });
  if (!is_file) return sets;
  const auto named = std::find_if(sets.begin(), sets.end(), [&](const FileSet& set) {
    return set.prefix == prefix_of(folder / path.filename());
  });
  if (named == sets.end()) return {};
  const std::string run_id = named->metadata.run_id;
  std::erase_if(sets, [&](const FileSet& set) { return set.metadata.run_id != run_id; });
  return sets;
}

V2Reader::V2Reader(const FileSet& set) {
  for (size_t file = 0; file < kSuffixes.size(); ++file)
    files_.emplace_back(set.path(static_cast<SetFile>(file)));
  std::vector<Metadata> metadata;
  read_all(files_[static_cast<size_t>(SetFile::kMetadata)], metadata);
  read_all(files_[static_cast<size_t>(SetFile::kSourceFiles)], source_files);
  read_all(files_[static_cast<size_t>(SetFile::kStackFrames)], stack_frames);
  // The stream of ops reports any damage to this file.
  RecordFile for_devices(set.path(SetFile::kGraphs));
  read_all(for_devices, devices);
  RecordFile for_graphs(set.path(SetFile::kGraphs));
  read_all(for_graphs, graphs);
}

}  // namespace whynan::tfdbg
