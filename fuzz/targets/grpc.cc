// The debug server: each part is one message, and its name is the call.

#include "fuzz/commands.h"
#include "fuzz/targets.h"
#include "whynan/blame/verdict.h"
#include "whynan/debug_ops/server/stream.h"

namespace whynan::fuzz {

void fuzz_grpc(const Input& input) {
  const tfdbg::Observer observer{[](const std::string&) {}, [](Trace& trace) { render(analyse(trace)); }};
  tfdbg::Server server(fresh_folder(), observer, {.disk = 16U << 20U, .open_chunks = 16U << 20U});
  server.gates.set("*", tfdbg::GateState::kReadOnly);
  std::optional<tfdbg::Stream> stream;
  const auto end_stream = [&] {
    if (stream) stream->finish();
    stream.reset();
  };
  for (const Part& part : input) {
    try {
      if (part.name == "event") (stream ? *stream : stream.emplace(server, "host")).receive(part.bytes);
      if (part.name == "traceback") server.add_traceback("host", part.bytes);
      if (part.name == "sources") server.add_source_files("host", part.bytes);
      if (part.name == "reply") tfdbg::decode_reply(part.bytes);
      if (part.name == "end") end_stream();
    } catch (const Error&) {
      end_stream();
    }
  }
  end_stream();
  server.store_unclaimed_code();
}

}  // namespace whynan::fuzz
