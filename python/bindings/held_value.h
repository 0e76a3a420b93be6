#pragma once

#include <nanobind/nanobind.h>

#include "whynan/capture/values.h"

namespace whynan::python {

// A Value that owns its shape, and keeps its memory alive.
struct HeldValue {
  // `array` exports a dense row-major buffer.
  HeldValue(nanobind::handle array, DType dtype);
  explicit HeldValue(double literal);
  HeldValue(const HeldValue&) = delete;
  HeldValue& operator=(const HeldValue&) = delete;
  ~HeldValue() { PyBuffer_Release(&buffer); }

  Value value;
  Shape shape;
  double number = 0;
  Py_buffer buffer{};
};

}  // namespace whynan::python
