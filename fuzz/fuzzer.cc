// libFuzzer's entry points. WHYNAN_FUZZ names the target.

#include <cstdlib>

#include "fuzz/mutator.h"
#include "fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const kName = std::getenv("WHYNAN_FUZZ");
  static const whynan::fuzz::Target kTarget = whynan::fuzz::target_named(kName != nullptr ? kName : "");
  kTarget(whynan::fuzz::split_input({reinterpret_cast<const char*>(data), size}));
  return 0;
}

// libFuzzer finds it by its name.
extern "C" [[gnu::visibility("default")]] size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                                                         size_t most, unsigned seed) {
  whynan::fuzz::Input input = whynan::fuzz::split_input({reinterpret_cast<const char*>(data), size});
  whynan::fuzz::mutate(input, seed);
  return whynan::fuzz::join_input(input).copy(reinterpret_cast<char*>(data), most);
}
