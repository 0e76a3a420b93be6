#pragma once

#include "whynan/base/error.h"
#include "whynan/formats/tensorflow/tensor.h"

// A short list of values repeats its last, so a few bytes could ask for any amount of memory. Internal.
namespace whynan::tf {

inline constexpr int64_t kMaxPaddedBytes = int64_t{256} << 20U;

// The tensors of one message are all held at once, so they share the limit.
class SharedPadding {
 public:
  explicit SharedPadding(std::string_view message)
      : left_(kMaxPaddedBytes + std::ssize(message) * kMaxGrowth) {}

  void count(const Tensor& decoded) {
    left_ -= std::ssize(decoded.owned);
    for (const std::string& text : decoded.strings)
      left_ -= static_cast<int64_t>(sizeof(std::string) + text.size());
    if (left_ < 0) throw Error("the tensors of a record repeat their last values to more than 256 MB");
  }

 private:
  // With no padding: an empty string is two bytes in a message.
  static constexpr int64_t kMaxGrowth = sizeof(std::string) / 2;

  int64_t left_;
};

}  // namespace whynan::tf
