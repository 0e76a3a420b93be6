// For `whynan run --pdb`. A birth is known to be harmful only later, when its frames have returned or their
// variables have new values. So this copies the variables of each frame as a value is born. A derivative has
// no frames of its own, so it does the same at each op whose derivative may give birth.
//
// It runs no Python code, which a compiler or a debugger would see.

#include "birth_frames.h"

#include <algorithm>
#include <map>
#include <vector>

#include "released_gil.h"
#include "whynan/ops/op_rule.h"
#include "whynan/record/op_listener.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

// The copies keep tensors alive. Of a line in a loop, the first few and the latest few in a step stay.
constexpr size_t kCopiesPerLine = 8;
constexpr int64_t kStepsKept = 2;

struct Range {
  uint64_t first = 0;
  uint64_t end = 0;

  [[nodiscard]] bool has(uint64_t number) const { return first <= number && number < end; }
};

struct Copy {
  Range births;
  Range nodes;  // of its derivative
  nb::object frames;
  nb::object forward_frames;  // for part of a derivative
};

// By step and stack. The GIL guards it. Freeing a copy may run the program's code, so none is freed in it.
using Copies = std::map<std::pair<int64_t, uint32_t>, std::vector<Copy>>;
Copies& copies = *new Copies;

// (code, line, globals, locals) of each, innermost first.
nb::list copy_frames() {
  nb::list frames;
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame.is_valid() && !frame.is_none(); frame = frame.attr("f_back")) {
    const nb::dict locals;
    const nb::object own = frame.attr("f_locals");
    if (PyDict_Update(locals.ptr(), own.ptr()) != 0) throw nb::python_error();
    frames.append(
        nb::make_tuple(frame.attr("f_code"), frame.attr("f_lineno"), frame.attr("f_globals"), locals));
  }
  return frames;
}

const Copy* find_copy(Range Copy::*range, uint64_t number) {
  for (const auto& [place, line] : copies) {
    const auto found =
        std::ranges::find_if(line, [&](const Copy& copy) { return (copy.*range).has(number); });
    if (found != line.end()) return &*found;
  }
  return nullptr;
}

void keep(int64_t step, uint32_t stack, Copy copy, uint64_t running_node) {
  copy.frames = copy_frames();
  if (const Copy* forward = running_node != 0 ? find_copy(&Copy::nodes, running_node) : nullptr)
    copy.forward_frames = forward->frames;
  Copies old;
  while (!copies.empty() && copies.begin()->first.first <= step - kStepsKept)
    old.insert(copies.extract(copies.begin()));
  std::vector<Copy>& line = copies[{step, stack}];
  line.push_back(std::move(copy));
  if (line.size() <= kCopiesPerLine) return;
  const auto middle = line.begin() + kCopiesPerLine / 2;
  const Copy dropped = std::move(*middle);
  line.erase(middle);
}

bool derivative_may_give_birth(const WhynanCall& call) {
  if (call.first_new_node == call.end_new_node) return false;
  const OpRule& rule = op_rule(static_cast<const Op*>(call.op)->name);
  return !rule.slope.cause.empty() || rule.traits.is(op_flag::kHasPoles);
}

void see_op(const WhynanCall* call, uint32_t stack, uint64_t older_births) {
  Recorder& recorder = Recorder::instance();
  Copy copy{.births = {older_births + 1, recorder.birth_count() + 1}};
  if (copy.births.first == copy.births.end && (call == nullptr || !derivative_may_give_birth(*call))) return;
  if (call != nullptr) copy.nodes = {call->first_new_node, call->end_new_node};
  const int64_t step = recorder.step();
  const PyGILState_STATE gil = wait_if_unwound(PyGILState_Ensure);
  try {
    keep(step, stack, std::move(copy), call != nullptr ? call->running_node : 0);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the debugger says that it has no copy
  }
  PyGILState_Release(gil);
}

nb::list frames_of_birth(const Report& report, size_t finding) {
  const Copy* found = find_copy(&Copy::births, report.findings.at(finding).birth.id);
  const Copy copy = found != nullptr ? *found : Copy();
  nb::list stacks;
  for (const nb::object& frames : {copy.forward_frames, copy.frames}) {
    if (frames.is_valid()) stacks.append(frames);
  }
  return stacks;
}

// What is computed at the debugger's prompt is no part of the program.
void call_without_new_harm(const nb::callable& work) {
  HeldSinks held{Recorder::instance().birth_count()};
  Recorder::hold_sinks(&held);
  const std::unique_ptr<HeldSinks, void (*)(HeldSinks*)> leave(
      &held, [](HeldSinks*) { Recorder::hold_sinks(nullptr); });
  work();
}

}  // namespace

void bind_birth_frames(nb::module_& module) {
  module.def("keep_birth_frames", [](bool on) {
    op_listener = on ? see_op : nullptr;
    Copies().swap(copies);
  });
  module.def("frames_of_birth", frames_of_birth);
  module.def("copy_frames", copy_frames);
  module.def("call_without_new_harm", call_without_new_harm);
}

}  // namespace whynan::python
