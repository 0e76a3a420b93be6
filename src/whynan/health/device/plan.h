#pragma once

#include <span>

#include "whynan/health/device/job.h"
#include "whynan/health/health.h"
#include "whynan/tensor/tensor_view.h"

// The host's side of a job: from tensors to parts, and from readings to Health.
namespace whynan::device {

struct Subject {
  TensorView view;
  Depth depth = Depth::kNone;  // kNone to be read only in an examination
};

struct Request {
  std::span<const Subject> subjects;  // at least one is scanned
  bool examines = false;
  int witnessed = 0;  // see Probe; they are real, and broadcast to the first
};

// Adds a probe of as many of the first subjects as fit, and returns their number: 0 if there is no room for
// one that is scanned. Throws std::invalid_argument for a tensor that cannot be read, and leaves `job` as it
// was. `blocks` is the most for one tensor.
size_t add_probe(Job& job, const Request& request, int blocks, Result& result);

// Makes room for the next launch, without writing all of its 4 KB.
void clear(Job& job);

Health health_of(const Reading& reading, const TensorView& tensor);

}  // namespace whynan::device
