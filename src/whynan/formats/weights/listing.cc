#include "whynan/formats/weights/listing.h"

#include <fmt/core.h>

#include "whynan/base/paths.h"

namespace whynan::weights {

namespace fs = std::filesystem;

Blob Listing::blob_of(std::string_view part) const {
  return {source_, part.empty() ? 0 : static_cast<uint64_t>(part.data() - bytes().data()), part.size()};
}

StoredTensor& Listing::add(std::string_view key, Array array) {
  const uint64_t span = span_of(array);
  if (span > 0 && (array.start > array.blob.size || span > array.blob.size - array.start)) {
    throw Error(
        fmt::format("its shape needs {} bytes at offset {}, but its data has only {}: it is cut short or "
                    "out of range",
                    span, array.start, array.blob.size));
  }
  StoredTensor tensor{.file = array.blob.source->path,
                      .key = std::string(key),
                      .dtype = array.dtype,
                      .shape = array.shape,
                      .bytes = std::min<int64_t>(span, element_count(array.shape) * info(array.dtype).size)};
  tensor.read = [array = std::move(array)](const PieceHandler& handle) { read_array(array, handle); };
  return add(std::move(tensor));
}

StoredTensor& Listing::add(StoredTensor tensor) {
  key_bytes_ += tensor.key.size();
  if (tensors_.size() == kMaxTensors || key_bytes_ > kMaxKeyBytes) throw_too_many();
  if (tensor.file.empty()) tensor.file = path();
  if (tensor.type.empty()) tensor.type = info(tensor.dtype).name;
  tensor.is_named = !tensor.key.empty();
  if (!tensor.is_named) tensor.key = path().stem();
  tensor.read = [read = std::move(tensor.read), file = tensor.file.string(),
                 key = excerpt(tensor.key)](const PieceHandler& handle) {
    try {
      read(handle);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", file, about(key, error.what())));
    }
  };
  return tensors_.emplace_back(std::move(tensor));
}

void Listing::fail_type(std::string_view key, std::string_view type) {
  fail(key, fmt::format("unknown dtype {}", excerpt(type)));
}

void Listing::reserve(std::string_view key, const Blob& blob) {
  if (blob.stored_size() > 0)
    reserved_.push_back({blob.source.get(), blob.offset, blob.offset + blob.stored_size(), excerpt(key)});
}

std::optional<Blob> Listing::data_file(const fs::path& path) {
  const auto [found, is_new] = data_files_.try_emplace(path);
  if (!is_new) return found->second;
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) {
    fail("", fmt::format("its data file {} is missing ({})", path.string(), error.message()));
  } else {
    found->second = Blob{std::make_shared<Source>(Source{path}), 0, size};
  }
  return found->second;
}

void Listing::check_overlaps() {
  std::ranges::stable_sort(reserved_, {}, [](const Reserved& part) {
    return std::pair(reinterpret_cast<uintptr_t>(part.source), part.begin);
  });
  const auto first = std::ranges::adjacent_find(reserved_, [](const Reserved& a, const Reserved& b) {
    return a.source == b.source && b.begin < a.end;
  });
  if (first != reserved_.end())
    throw Error(fmt::format("the offsets of {} and {} overlap", first->key, std::next(first)->key));
}

void Listing::finish(Checkpoint& checkpoint) {
  check_overlaps();
  std::ranges::move(tensors_, std::back_inserter(checkpoint.tensors));
  failures_.append_to(checkpoint.errors, path());
  skips_.append_to(checkpoint.skipped, path());
}

void Listing::Notes::add(std::string_view key, std::string_view cause) {
  if (count++ == 0) first = about(key, cause);
}

void Listing::Notes::append_to(std::vector<std::string>& lines, const fs::path& path) const {
  if (count == 0) return;
  lines.push_back(fmt::format("{}: {}", path.string(), first));
  if (count > 1) lines.back() += fmt::format(" (and {} more)", count - 1);
}

void throw_too_many() {
  throw Error(fmt::format("the file is past the limit of {} tensors, or {} MiB of keys", kMaxTensors,
                          kMaxKeyBytes >> 20U));
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMax = 200;
  std::string shown(text.substr(0, kMax));
  std::ranges::replace(shown, '\0', '?');  // which would end an Error's message
  return text.size() > kMax ? shown + "..." : shown;
}

std::string about(std::string_view key, std::string_view cause) {
  return key.empty() ? std::string(cause) : fmt::format("tensor {}: {}", excerpt(key), cause);
}

Blob part_of(const Blob& whole, uint64_t offset, uint64_t size) {
  if (offset > whole.size || size > whole.size - offset) {
    throw Error(
        fmt::format("its {} bytes at offset {} are out of range, past the end of the {} bytes of data in "
                    "{}: the file is cut short (truncated), or its header is wrong",
                    size, offset, whole.size, whole.source->path.filename().string()));
  }
  return {whole.source, whole.offset + offset, size};
}

fs::path path_beside(const fs::path& referrer, std::string_view name) {
  const fs::path relative = fs::path(name).lexically_normal();
  const fs::path folder = referrer.parent_path();
  fs::path path = folder / relative;
  if (relative.is_absolute() || name.find('\0') != std::string_view::npos ||
      !is_within(path.parent_path() / ".", folder / ".") || relative == "..") {
    throw Error(fmt::format("the path {} leads outside its folder", excerpt(name)));
  }
  return path;
}

}  // namespace whynan::weights
