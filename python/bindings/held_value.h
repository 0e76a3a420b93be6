#pragma once

#include <nanobind/nanobind.h>

#include "whynan/record/values.h"

namespace whynan::python {

// A Value that owns its shape, and keeps its memory alive.
struct HeldValue {
  // `array` exports a dense row-major buffer.
  HeldValue(nanobind::handle array, DType dtype);
  explicit HeldValue(double literal);
  // With no `owner`, the memory lasts only while the caller says.
  HeldValue(const Value& borrowed, nanobind::handle owner);
  HeldValue(const HeldValue&) = delete;
  HeldValue& operator=(const HeldValue&) = delete;
  ~HeldValue() { PyBuffer_Release(&buffer); }

  Value value;
  Shape shape;
  double number = 0;
  Py_buffer buffer{};
  nanobind::object owner;
};

using Held = const std::vector<HeldValue*>&;

// The values side by side. Their storages go back to the holders.
class Lent : public std::vector<Value> {
 public:
  explicit Lent(Held holders) : holders_(holders) {
    for (const HeldValue* holder : holders) push_back(holder->value);
  }
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  ~Lent() {
    for (size_t index = 0; index < size(); ++index) holders_[index]->value.storage = at(index).storage;
  }
  operator std::span<Value>() && { return {data(), size()}; }  // NOLINT(google-explicit-constructor)

 private:
  Held holders_;
};

// A digest of where each of the calling thread's frames stands. It holds while their code is kept alive.
uint64_t call_site_key();

}  // namespace whynan::python
