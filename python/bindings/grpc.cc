#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings.h"
#include "no_gil.h"
#include "whynan/base/escape_controls.h"
#include "whynan/blame/verdict.h"
#include "whynan/debug_ops/grpc_sink.h"
#include "whynan/debug_ops/server/stream.h"
#include "whynan/report/json.h"
#include "whynan/report/news.h"
#include "whynan/report/terminal.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using namespace tfdbg;
// Whatever takes a lock goes without the interpreter's, since the lock's holder may call back.
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <class Work>
auto unlocked(Work work) {
  const ReleasedGil released;
  return work();
}

nb::object reply_of(const std::optional<std::string>& reply) {
  return reply ? nb::object(bytes_of(*reply)) : nb::none();
}

class PythonCall final : public GrpcCall {
 public:
  explicit PythonCall(const std::string& address) {
    const nb::gil_scoped_acquire locked;
    call_ = nb::module_::import_("whynan.tfdbg._transport").attr("Call")(address);
  }
  ~PythonCall() override {
    const nb::gil_scoped_acquire locked;
    if (!nb::steal(PyObject_CallMethod(call_.ptr(), "close", nullptr))) PyErr_WriteUnraisable(call_.ptr());
    call_.reset();
  }

  void send(std::string_view event) override {
    const nb::gil_scoped_acquire locked;
    call_.attr("send")(bytes_of(event));
  }
  void stop_sending() override {
    const nb::gil_scoped_acquire locked;
    call_.attr("send")(nb::none());
  }
  std::optional<std::string> receive() override {
    const nb::gil_scoped_acquire locked;
    const nb::object reply = call_.attr("receive")();
    return reply.is_none() ? std::nullopt : std::optional<std::string>(view_of(nb::cast<nb::bytes>(reply)));
  }

 private:
  nb::object call_;
};

// `tell` takes the text to show, and the JSON of a report or None.
Observer observer_for(const nb::callable& tell, bool colour) {
  const auto on_notice = [tell](const std::string& line) {
    const nb::gil_scoped_acquire locked;
    tell(bytes_of("whynan: " + escape_controls(line) + "\n"), nb::none());
  };
  const auto on_harm = [tell, colour, news = std::make_shared<News>()](Trace& trace) {
    for (const Report& report : news->in(analyse(trace))) {
      const nb::gil_scoped_acquire locked;
      tell(bytes_of(to_terminal(report, {colour})), to_json(report));
    }
  };
  return {on_notice, on_harm};
}

void bind_sink(nb::module_& module) {
  set_grpc_transport([](const std::string& address) -> std::unique_ptr<GrpcCall> {
    return std::make_unique<PythonCall>(address);
  });
  module.def("begin_grpc_run", [](std::string_view url, int64_t step, std::vector<std::string> fetches,
                                  const nb::bytes& graph_def, const std::string& device) {
    const auto time = static_cast<int64_t>(tf::seconds_since_1970() * 1e6);
    std::vector<DumpedGraph> graphs;
    if (graph_def.size() > 0) graphs.push_back({device, time, std::string(view_of(graph_def))});
    const ReleasedGil released;
    GrpcSink::shared(url)->begin_run({.global_step = step, .output_names = std::move(fetches), .time = time},
                                     graphs);
  });
  module.def(
      "end_grpc_run", [](std::string_view url) { GrpcSink::shared(url)->end_run(); }, NoGil());
}

void bind_server(nb::module_& module) {
  nb::enum_<GateState>(module, "GateState")
      .value("DISABLED", GateState::kDisabled)
      .value("READ_ONLY", GateState::kReadOnly)
      .value("READ_WRITE", GateState::kReadWrite);
  nb::class_<Breakpoint>(module, "Breakpoint")
      .def_ro("number", &Breakpoint::number)
      .def_ro("client", &Breakpoint::client)
      .def_prop_ro("key", [](const Breakpoint& self) { return bytes_of(escape_controls(self.key)); })
      .def_ro("tensor", &Breakpoint::tensor);
  nb::class_<Server>(module, "Server")
      .def("__init__",
           [](Server* self, const std::filesystem::path& folder, uint64_t max_disk, const nb::callable& tell,
              bool on_stdout) {
             new (self) Server(folder, observer_for(tell, on_stdout && wants_colour(STDOUT_FILENO)),
                               {.disk = max_disk});
           })
      .def("add_traceback",
           [](Server& self, const std::string& host, const nb::bytes& message) {
             unlocked([&] { self.add_traceback(host, view_of(message)); });
           })
      .def("add_source_files",
           [](Server& self, const std::string& host, const nb::bytes& message) {
             unlocked([&] { self.add_source_files(host, view_of(message)); });
           })
      .def("store_unclaimed_code", &Server::store_unclaimed_code, NoGil())
      .def(
          "set_state",
          [](Server& self, const std::string& key, GateState state) { self.gates.set(key, state); }, NoGil())
      .def("states",
           [](const Server& self) {
             nb::dict states;
             for (const auto& [key, state] : unlocked([&] { return self.gates.states(); }))
               states[bytes_of(escape_controls(key))] = state;
             return states;
           })
      .def(
          "waiting",
          [](Server& self, double timeout) {
            return self.breakpoints.waiting(std::chrono::duration<double>(timeout));
          },
          NoGil())
      .def(
          "release",
          [](Server& self, std::optional<int64_t> number) { return self.breakpoints.release(number); },
          nb::arg().none(), NoGil())
      .def(
          "release_for_good", [](Server& self) { self.breakpoints.close(); }, NoGil());
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<Server&, std::string>(), nb::keep_alive<1, 2>())
      .def("receive",
           [](Stream& self, const nb::bytes& event) {
             return reply_of(unlocked([&] { return self.receive(view_of(event)); }));
           })
      .def("finish", [](Stream& self) { return reply_of(unlocked([&] { return self.finish(); })); })
      .def("cancel", &Stream::cancel, NoGil());
}

}  // namespace

void bind_grpc(nb::module_& module) {
  bind_sink(module);
  bind_server(module);
}

}  // namespace whynan::python
