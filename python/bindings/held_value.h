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

// A digest of where each of the calling thread's frames stands. It holds while their code is kept alive.
uint64_t call_site_key();

}  // namespace whynan::python
