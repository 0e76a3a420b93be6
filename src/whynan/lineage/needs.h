#pragma once

#include "whynan/lineage/op_call.h"

// Which of an op's inputs a device must read for lineage, decided before any earlier result is in.
namespace whynan {

// What lineage will know of a storage by the time that it reaches the op.
struct Outlook {
  bool scanned = false;        // as in Storage
  bool written_whole = false;  // by its last write, so that op's result says what is in it
  bool replayed = false;       // a graph writes it too, out of our sight

  void note_write(const Operand& output) {
    written_whole = output.covers_storage() && is_inexact(output.view.dtype);
    if (output.covers_storage()) scanned = written_whole;
  }
  void note_scan(const Operand& input) { scanned = scanned || input.covers_storage(); }
  [[nodiscard]] bool tells_all_of(const Operand& view) const {
    return written_whole && !replayed && view.covers_storage();
  }
};

enum class Need : uint8_t { kNever, kIfNonFinite, kAlways };

// For a call that Lineage::settle_traits has seen. An input that the op overwrites is read before it runs.
Need need_for(const OpCall& call, size_t input, const Outlook& outlook);

}  // namespace whynan
