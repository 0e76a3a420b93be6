#include <fmt/core.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "whynan/base/file.h"
#include "whynan/formats/logs/logs.h"

namespace whynan::logs {
namespace {

constexpr size_t kMaxStateBytes = 100'000'000;
constexpr int kMaxStateDepth = 32;
constexpr size_t kMaxEntryValues = 10'000;

// Python writes these bare, which is not JSON.
std::string with_non_finite_quoted(std::string_view text) {
  std::string quoted;
  quoted.reserve(text.size());
  bool is_in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto quote = [&](std::string_view word) {
      if (text[at] != word[0] || !text.substr(at).starts_with(word)) return false;
      quoted.append(1, '"').append(word).append(1, '"');
      at += word.size() - 1;
      return true;
    };
    if (!is_in_string && (quote("NaN") || quote("Infinity") || quote("-Infinity"))) continue;
    quoted += text[at];
    if (text[at] == '"') is_in_string = !is_in_string;
    if (is_in_string && text[at] == '\\' && at + 1 < text.size()) quoted += text[++at];
  }
  return quoted;
}

// Holds one entry of log_history at a time.
class HistoryReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Curves curves;

 private:
  static constexpr int kEntryDepth = 3;

  [[nodiscard]] bool is_in_entry() const { return is_in_history_ && depth_ == kEntryDepth; }

  bool take(double value) {
    if (!is_in_entry()) return true;
    if (entry_.size() == kMaxEntryValues)
      throw Error(fmt::format("an entry is past the limit of {} values", kMaxEntryValues));
    entry_.emplace_back(std::move(key_), value);
    key_.clear();
    return true;
  }
  bool enter() {
    if (++depth_ > kMaxStateDepth)
      throw Error(fmt::format("its JSON is nested past the limit of {} levels", kMaxStateDepth));
    return true;
  }
  bool leave() {
    if (is_in_entry()) {
      for (const auto& [tag, value] : entry_) {
        if (step_) curves.add(tag, {*step_, value});
      }
      entry_.clear();
      step_.reset();
    }
    --depth_;
    return true;
  }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool number_integer(number_integer_t value) override { return take(static_cast<double>(value)); }
  bool number_unsigned(number_unsigned_t value) override {
    if (is_in_entry() && key_ == "step") step_ = static_cast<int64_t>(value);
    return take(static_cast<double>(value));
  }
  bool number_float(number_float_t value, const string_t&) override { return take(value); }
  bool string(string_t& text) override {
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    return text.empty() || *end != '\0' || take(value);
  }
  bool key(string_t& text) override {
    if (depth_ == 1) is_in_history_ = text == "log_history";
    key_ = text;
    return true;
  }
  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool parse_error(size_t, const std::string&, const nlohmann::json::exception&) override {
    throw Error("it is cut short, or is not JSON");
  }

  int depth_ = 0;
  bool is_in_history_ = false;
  std::string key_;
  std::optional<int64_t> step_;
  std::vector<std::pair<std::string, double>> entry_;
};

}  // namespace

Curves read_trainer_state(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  try {
    if (mapped.bytes().size() > kMaxStateBytes)
      throw Error(fmt::format("it is past the limit of {} bytes", kMaxStateBytes));
    HistoryReader reader;
    nlohmann::json::sax_parse(with_non_finite_quoted(mapped.bytes()),
                              static_cast<nlohmann::json_sax<nlohmann::json>*>(&reader));
    return std::move(reader.curves);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", file.string(), error.what()));
  }
}

}  // namespace whynan::logs
