#pragma once

#include <functional>
#include <string>

#include "whynan/trace/reader.h"

namespace whynan::tfdbg {

// How a server tells its user. Any thread may call these.
struct Observer {
  std::function<void(const std::string& line)> on_notice;  // it may hold a client's text
  // A non-finite value has reached a sink. The trace is of one client, whose number is its rank.
  std::function<void(Trace& trace)> on_harm;
};

}  // namespace whynan::tfdbg
