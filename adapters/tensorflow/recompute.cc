#include "recompute.h"

#include "whynan/formats/tensorflow/wire.h"

namespace whynan::tf_adapter {
namespace {

void expect_success() {
  const std::string message = api.TF_Message(status());
  if (has_failed()) throw Error(message);
}

// A ConfigProto: no GPU, the calling thread alone, and the ops exactly as they are given.
std::string configuration() {
  std::string config;
  wire::Writer out(config);
  wire::put_message(out, 1, [](wire::Writer& count) { wire::put(count, 1, "GPU"); });
  out.add_int32(5, -1);
  wire::put_message(out, 10, [](wire::Writer& options) {
    wire::put_message(options, 3, [](wire::Writer& optimizer) { optimizer.add_enum(3, -1); });
    wire::put_message(options, 10, [](wire::Writer& rewriter) { rewriter.add_bool(19, true); });
  });
  return config;
}

}  // namespace

void Recomputer::open() {
  using Owned = std::unique_ptr<void, void (*)(void*)>;
  Owned graph(api.TF_NewGraph(), api.TF_DeleteGraph);
  const Buffer definition{probe_.graph.data(), probe_.graph.size()};
  const Owned importing(api.TF_NewImportGraphDefOptions(), api.TF_DeleteImportGraphDefOptions);
  api.TF_GraphImportGraphDef(graph.get(), &definition, importing.get(), status());
  expect_success();
  const Owned options(api.TF_NewSessionOptions(), api.TF_DeleteSessionOptions);
  const std::string config = configuration();
  api.TF_SetConfig(options.get(), config.data(), config.size(), status());
  expect_success();
  session_ = api.TF_NewSession(graph.get(), options.get(), status());
  expect_success();
  graph_ = graph.release();
}

std::vector<OwnedTensor> Recomputer::run(std::span<void* const> held, std::span<const int32_t> wanted) {
  std::call_once(opened_, [&] { open(); });
  std::vector<Output> placeholders;
  std::vector<void*> fed;
  for (int32_t input = 0; input < std::ssize(held); ++input) {
    void* placeholder = api.TF_GraphOperationByName(graph_, Probe::name_of_input(input).c_str());
    if (placeholder == nullptr) continue;
    placeholders.push_back({placeholder, 0});
    fed.push_back(held[input]);
  }
  std::vector<Output> fetches;
  for (const int32_t place : wanted) {
    const Probe::Tensor& tensor = probe_.tensors[place];
    fetches.push_back(
        {api.TF_GraphOperationByName(graph_, Probe::name_of_node(tensor.node).c_str()), tensor.slot});
  }
  std::vector<void*> fetched(fetches.size());
  api.TF_SessionRun(session_, nullptr, placeholders.data(), fed.data(), static_cast<int>(fed.size()),
                    fetches.data(), fetched.data(), static_cast<int>(fetched.size()), nullptr, 0, nullptr,
                    status());
  std::vector<OwnedTensor> results(fetched.begin(), fetched.end());
  expect_success();
  return results;
}

}  // namespace whynan::tf_adapter
