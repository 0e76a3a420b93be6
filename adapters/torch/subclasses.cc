#include "subclasses.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "watched_call.h"

namespace whynan::torch_adapter {
namespace {

thread_local bool expects_handler = false;

// The profiler's mark is the only code of ours that can run between torch's guard and the handler.
std::unique_ptr<at::ObserverContext> on_profiled_call(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if ((name == "PythonSubclass" || name == "PythonDispatchMode") && std::exchange(expects_handler, false))
    c10::impl::tls_set_dispatch_key_excluded(kKey, false);
  return nullptr;
}

bool is_tracing() {
  using Mode = c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return TorchDispatchModeTLS::get_mode(Mode::FAKE) || TorchDispatchModeTLS::get_mode(Mode::PROXY) ||
         TorchDispatchModeTLS::get_mode(Mode::FUNCTIONAL);
}

}  // namespace

void InsidePythonDispatch::begin() {
  was_expected_ = std::exchange(expects_handler, !is_tracing());
  if (!expects_handler) return;
  callback_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_profiled_call).scopes({at::RecordScope::FUNCTION}));
}

void InsidePythonDispatch::end() const {
  if (callback_ != 0) at::removeCallback(callback_);
  expects_handler = was_expected_.value_or(false);
}

}  // namespace whynan::torch_adapter
