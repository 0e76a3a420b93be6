#include "whynan/record/device/host_copies.h"

#include <algorithm>

#include "whynan/health/scan.h"

namespace whynan {
namespace {

// Up to here, a copy costs about as much as the wait for a check.
constexpr int64_t kSmallBytes = int64_t{4} << 20U;
// These bound the host's memory, and the time from one alarm to the next tape.
constexpr int64_t kMaxBytesForOp = int64_t{1} << 30U;
constexpr int64_t kMaxBytesInAll = int64_t{4} << 30U;

// A device's strides are never negative.
int64_t bytes_spanned(const Operand& operand) { return byte_range(operand.view).high; }

}  // namespace

void HostCopies::Source::turn(bool on) {
  if (!is_on.exchange(on)) bytes_left = kMaxBytesInAll;
}

bool HostCopies::take(Source& source, std::span<Operand> inputs, std::span<Operand> outputs, bool must) try {
  copies_.clear();
  if (source.backend == nullptr || !(source.is_on || must)) return false;
  std::vector<std::pair<Operand*, device::Stream>> wanted;
  int64_t bytes = 0;
  for (const std::span<Operand> operands : {inputs, outputs}) {
    for (Operand& operand : operands) {
      if (!operand.is_on_device()) continue;
      const device::Stream stream = current_stream(source.stream_of, operand.view.device_index);
      if (source.backend->is_capturing(stream)) return false;
      wanted.emplace_back(&operand, stream);
      bytes += bytes_spanned(operand);
    }
  }
  if (bytes > kSmallBytes && !must) {
    const auto is_bad = [](const auto& each) {
      const auto& [operand, stream] = each;
      return operand->has_values() && check(operand->view, {.stream = stream.handle}).has_non_finite();
    };
    if (bytes > std::min(kMaxBytesForOp, source.bytes_left.load()) || std::ranges::none_of(wanted, is_bad))
      return false;
    source.bytes_left -= bytes;
  }
  std::vector<const std::byte*> copied;
  for (const auto& [operand, stream] : wanted) {
    std::vector<std::byte>& copy = copies_.emplace_front(bytes_spanned(*operand));
    if (!copy.empty()) source.backend->read(stream, copy.data(), operand->view.data, copy.size());
    copied.push_back(copy.data());
  }
  for (size_t index = 0; index < wanted.size(); ++index) {
    TensorView& view = wanted[index].first->view;
    view = {copied[index], view.dtype, view.shape, view.strides};
  }
  return true;
} catch (const std::runtime_error&) {
  return false;  // the device has failed, which the op's probe will tell
}

}  // namespace whynan
