#include "whynan/formats/weights/weights.h"

#include <fmt/core.h>

#include <charconv>
#include <set>
#include <unordered_set>
#include <utility>

#include "whynan/base/words.h"
#include "whynan/formats/weights/parsers.h"
#include "whynan/formats/weights/recognise.h"

namespace whynan::weights {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing);
}

bool is_folder(const fs::path& path) {
  std::error_code missing;
  return fs::is_directory(path, missing);
}

// Even as a link to nothing.
bool is_there(const fs::path& path) {
  std::error_code missing;
  return fs::exists(fs::symlink_status(path, missing));
}

fs::path with_suffix(fs::path path, std::string_view suffix) { return path += suffix; }
fs::path tf_index_of(fs::path data_shard) { return data_shard.replace_extension(".index"); }

// A Hugging Face cache keeps each file under its hash, and its snapshots link to that.
bool is_named_by_hash(const fs::path& path) {
  const std::string name = path.filename();
  return name.size() >= 40 && name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// torch.save is given any name, or none of its own. An unreadable file without a telling name is no concern.
bool is_unlabelled_weights(const fs::path& path) try {
  return !is_named_by_hash(path) && is_file(path) && looks_like_weights(path);
} catch (const Error&) {
  return false;
}

// One that promises weights and cannot be read counts, so that the user hears of it.
bool is_weight_file(const fs::path& path) try {
  const Promise promise = promise_of(path);
  if (promise == Promise::kNothing) return is_unlabelled_weights(path);
  if (promise != Promise::kMaybeWeights) return promise != Promise::kOtherFormat;
  return looks_like_weights(path) || (path.extension() == ".bin" && why_unusable(MappedFile(path).bytes()));
} catch (const Error&) {
  return true;
}

// Unlike an optimizer's state, or a trainer's arguments.
bool is_whole_model(const fs::path& path) {
  const Promise promise = promise_of(path);
  return (promise == Promise::kWeights || promise == Promise::kMaybeWeights) &&
         mentions(path.stem().native(), {"model", "consolidated"});
}

bool is_journal(const fs::path& path) { return path.extension() == ".journal"; }

// Visits the files of a folder and of those in it, each folder once. Hidden ones belong to Git or to a cache.
class FolderWalk {
 public:
  using Visit = std::function<void(const std::vector<fs::path>& files)>;

  FolderWalk(Visit visit, std::vector<std::string>& errors) : visit_(std::move(visit)), errors_(errors) {}

  void walk(const fs::path& folder) try {
    if (!seen_.insert(fs::canonical(folder)).second) return;
    std::vector<fs::path> files;
    std::vector<fs::path> folders;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path().filename().string().starts_with('.')) continue;
      (is_folder(entry) ? folders : files).push_back(entry);
    }
    std::ranges::sort(files);
    std::ranges::sort(folders);
    visit_(files);
    const bool is_trace = std::ranges::any_of(files, is_journal);
    for (const fs::path& inner : folders) {
      // A reproducer's tensors are bad on purpose, and are no model's.
      if (!is_trace || !inner.filename().string().starts_with("repro-")) walk(inner);
    }
  } catch (const fs::filesystem_error& error) {
    errors_.push_back(fmt::format("{}: cannot be read: {}", folder.string(), error.code().message()));
  }

 private:
  Visit visit_;
  std::vector<std::string>& errors_;
  std::set<fs::path> seen_;
};

class Opener {
 public:
  Checkpoint checkpoint;

  void open_named(const fs::path& path) {
    const Promise promise = promise_of(path);
    if (is_folder(path)) {
      FolderWalk([&](const auto& files) { open_found(files); }, checkpoint.errors).walk(path);
    } else if (!is_there(path) && is_there(with_suffix(path, ".index"))) {
      open_file(with_suffix(path, ".index"));
    } else if (path.filename() == "saved_model.pb") {
      open_file(path);
      if (const fs::path variables = path.parent_path() / "variables"; is_folder(variables))
        open_named(variables);
    } else if (promise == Promise::kTfData) {
      open_file(tf_index_of(path));
    } else if (promise == Promise::kShardIndex || path.extension() == ".json") {
      open_index(path, true, false);
    } else if (promise == Promise::kOtherFormat && is_file(path) && !is_unlabelled_weights(path)) {
      skip_format(path);
    } else {
      open_file(path);
    }
  }

  // Files that may belong to another come after those that may own them.
  void open_found(const std::vector<fs::path>& files) {
    std::map<Promise, std::vector<fs::path>> found;
    for (const fs::path& file : files) found[promise_of(file)].push_back(file);
    const bool has_others = std::ranges::any_of(files, is_whole_model);
    for (const fs::path& file : found[Promise::kShardIndex]) open_index(file, false, has_others);
    for (const fs::path& file : found[Promise::kWeights]) {
      if (!is_claimed(file)) check_numbering(file);
      open_file(file);
    }
    std::set<fs::path> tf_indexes;
    for (const fs::path& file : found[Promise::kTfData]) tf_indexes.insert(tf_index_of(file));
    for (const fs::path& index : tf_indexes) open_file(index);
    for (const fs::path& file : found[Promise::kMaybeWeights]) open_if_weights(file);
    for (const fs::path& file : found[Promise::kNothing]) {
      if (!is_claimed(file) && is_unlabelled_weights(file)) open_file(file);
    }
    for (const fs::path& file : found[Promise::kOtherFormat]) {
      const bool is_metadata = file.filename() == "fingerprint.pb" || file.filename() == "keras_metadata.pb";
      if (!is_claimed(file) && !is_metadata) skip_format(file);
    }
  }

 private:
  template <class Work>
  void guarded(const fs::path& path, Work work) try {
    work();
  } catch (const Error& error) {
    fail(path, error.what());
  } catch (const fs::filesystem_error& error) {
    fail(path, fmt::format("{} cannot be read: {}", excerpt(error.path1().string()), error.code().message()));
  }

  void fail(const fs::path& path, std::string_view cause) {
    const std::string name = path.string() + ": ";
    checkpoint.errors.push_back((cause.starts_with(name) ? "" : name) + std::string(cause));
  }
  void skip(const fs::path& path, std::string_view cause) {
    checkpoint.skipped.push_back(fmt::format("{}: {}", path.string(), cause));
  }
  void skip_format(const fs::path& path) {
    skip(path, fmt::format("the {} format is not read", path.extension().string()));
  }

  // Whether this is the first time. Two names for one blob, as a snapshot has for equal files, are two files.
  bool claim(const fs::path& path) { return claimed_.insert(path.lexically_normal()).second; }
  [[nodiscard]] bool is_claimed(const fs::path& path) const {
    return claimed_.contains(path.lexically_normal());
  }

  void open_claimed(const fs::path& path) {
    guarded(path, [&] {
      Listing listing(std::make_shared<Source>(Source{path}));
      list_file(listing);
      for (const auto& [data_file, blob] : listing.data_files()) claim(data_file);
      listing.finish(checkpoint);
    });
  }

  void open_file(const fs::path& path) {
    if (claim(path)) open_claimed(path);
  }

  void open_if_weights(const fs::path& path) {
    if (is_claimed(path)) return;
    guarded(path, [&] {
      const bool must_be = path.filename().string().find("pytorch_model") != std::string::npos;
      if (must_be || is_weight_file(path)) {
        check_numbering(path);
        open_file(path);
      } else {
        skip(path, "its format is not one that is read");
      }
    });
  }

  // Shards named as in model-00001-of-00003.gguf tell of each other without an index.
  void check_numbering(const fs::path& path) {
    constexpr size_t kDigits = 5;
    constexpr std::string_view kOf = "-of-";
    const std::string name = path.filename();
    const size_t of = name.rfind(kOf);
    if (of == std::string::npos || of <= kDigits || name[of - kDigits - 1] != '-') return;
    const std::string_view digits = std::string_view(name).substr(of + kOf.size(), kDigits);
    int count = 0;
    if (std::from_chars(digits.begin(), digits.end(), count).ptr != digits.begin() + kDigits) return;
    const auto shard = [&](int number) {
      return path.parent_path() /
             std::string(name).replace(of - kDigits, kDigits, fmt::format("{:05}", number));
    };
    if (!numbered_.insert(shard(0)).second) return;
    // Some count from 0, and then the last number is the count or one less.
    for (int number = 1; number <= (is_there(shard(0)) ? count - 1 : count); ++number) {
      if (is_there(shard(number)) || is_claimed(shard(number))) continue;
      return fail(shard(number), fmt::format("this shard of {} is missing", count));
    }
  }

  void open_index(const fs::path& index, bool is_named, bool has_others) {
    guarded(index, [&] {
      const MappedFile file(index);
      if (const auto cause = why_unusable(file.bytes())) throw Error(*cause);
      const auto shards = read_shard_index(file.bytes());
      if (shards.empty() && is_named) throw Error("not an index of shards: it has no weight_map");
      // A download of one format alone still brings the other formats' indexes.
      const auto is_fetched = [&](const auto& shard) { return is_there(path_beside(index, shard.first)); };
      if (has_others && !shards.empty() && std::ranges::none_of(shards, is_fetched))
        return skip(index, "none of its shards is here");
      for (const auto& shard : shards) guarded(index, [&] { open_shard(index, shard.first, shard.second); });
    });
  }

  void open_shard(const fs::path& index, const std::string& name, const std::vector<std::string>& keys) {
    const fs::path path = path_beside(index, name);
    if (!claim(path)) return;
    if (!is_file(path)) throw Error(fmt::format("its shard {} is missing", excerpt(name)));
    const size_t tensors_before = checkpoint.tensors.size();
    const size_t notes_before = checkpoint.errors.size() + checkpoint.skipped.size();
    open_claimed(path);
    if (checkpoint.errors.size() + checkpoint.skipped.size() > notes_before) return;
    std::unordered_set<std::string_view> held;
    for (const StoredTensor& tensor : std::span(checkpoint.tensors).subspan(tensors_before)) {
      // A sparse or wrapped tensor is listed as its parts, a few levels under its key.
      constexpr int kMaxLevels = 4;
      std::string_view key = tensor.key;
      for (int level = 0; level <= kMaxLevels; ++level, key = key.substr(0, key.rfind('.'))) held.insert(key);
    }
    for (const std::string& key : keys) {
      if (!held.contains(key))
        throw Error(about(key, fmt::format("it is missing from its shard {}", excerpt(name))));
    }
  }

  std::set<fs::path> claimed_;
  std::set<fs::path> numbered_;
};

// A trace or a dump may keep tensors in weight files of its own.
bool is_part_of_run(const fs::path& path) {
  return is_journal(path) || path.filename().string().starts_with("tfdbg_events");
}

}  // namespace

Checkpoint open(const fs::path& path) {
  Opener opener;
  opener.open_named(path);
  return std::move(opener.checkpoint);
}

Checkpoint open_together(const std::vector<fs::path>& files) {
  Opener opener;
  opener.open_found(files);
  return std::move(opener.checkpoint);
}

bool holds_weights(const fs::path& path) try {
  if (!is_there(path)) return is_there(with_suffix(path, ".index")) || promise_of(path) != Promise::kNothing;
  if (!is_folder(path)) return promise_of(path) != Promise::kNothing || looks_like_weights(path);
  bool has_weights = false;
  bool is_first = true;
  bool is_run = false;
  std::vector<std::string> errors;
  const auto visit = [&](const std::vector<fs::path>& files) {
    if (std::exchange(is_first, false)) is_run = std::ranges::any_of(files, is_part_of_run);
    has_weights = has_weights || is_run || std::ranges::any_of(files, is_weight_file);
  };
  FolderWalk(visit, errors).walk(path);
  return has_weights && !is_run;
} catch (const Error&) {
  return false;
}

}  // namespace whynan::weights
