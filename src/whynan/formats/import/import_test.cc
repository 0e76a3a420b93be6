#include "whynan/formats/import/import.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "whynan/base/record_file.h"
#include "whynan/formats/export/export.h"
#include "whynan/formats/import/tf_ops.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

TEST(TfOps, NeutralNames) {
  for (const auto& [type, name] : {std::pair("RealDiv", "div"),
                                   {"AddV2", "add"},
                                   {"BatchMatMulV3", "matmul"},
                                   {"Conv2D", "convolution"},
                                   {"SelectV2", "where"},
                                   {"Where", "nonzero"},
                                   {"LogSoftmax", "log_softmax"},
                                   {"CTCLossV2", "ctc_loss"},
                                   {"Log1p", "log1p"},
                                   {"_Arg", "arg"},
                                   {"_MklMatMul", "matmul"},
                                   {"_MklSoftmax", "softmax"},
                                   {"_MklFusedBatchMatMulV2", "matmul"},
                                   {"_MklNativeConv2DWithBias", "convolution"},
                                   {"_MklNativePadWithFusedConv2D", "convolution"},
                                   {"__inference_f_3", "call"}}) {
    EXPECT_EQ(tfdbg::tf_op(type).name, name);
  }
  EXPECT_EQ(tfdbg::tf_op("ResourceApplyAdam").kind, tfdbg::TfOp::kUpdates);
}

// Changes bytes inside records, and mends their checksums, so that the damage reaches the decoders.
std::string mutated(const fs::path& file, bool is_framed, std::mt19937& random) {
  const auto change = [&](std::string bytes, unsigned rarity) {
    if (!bytes.empty() && random() % rarity == 0)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    return bytes;
  };
  if (!is_framed) return change(std::string(MappedFile(file).bytes()), 12);
  std::string out;
  for (RecordFile records(file); records.next(
           [&](std::string_view payload) { append_frame(out, change(std::string(payload), 24)); });) {
  }
  return out;
}

TEST(Import, DamagedDumpsAreReadAndExportedAsFarAsTheyGo) {
  const fs::path scratch = fs::path(testing::TempDir()) / ("whynan-import-" + std::to_string(getpid()));
  int damaged = 0;
  int with_sinks = 0;
  constexpr int kRounds = 120;
  for (int seed = 0; seed < kRounds; ++seed) {
    std::mt19937 random(seed);
    const std::string name =
        std::array{"dump_v2_FULL_HEALTH", "dump_v2_FULL_TENSOR", "dump_v1_two_devices"}[seed % 3];
    fs::remove_all(scratch);
    fs::copy(fs::path(WHYNAN_REFERENCE) / name, scratch, fs::copy_options::recursive);
    std::vector<fs::path> files(fs::recursive_directory_iterator(scratch), {});
    std::sort(files.begin(), files.end());
    for (const fs::path& file : files) {
      if (fs::is_directory(file)) continue;
      const std::string bytes = mutated(file, name.starts_with("dump_v2"), random);
      std::ofstream(file, std::ios::binary) << bytes;
    }
    Trace trace = open_trace(scratch);
    damaged += trace.damage.empty() ? 0 : 1;
    with_sinks += trace.journals.begin()->second.sinks.empty() ? 0 : 1;
    EXPECT_EQ(export_tfdbg2(trace, scratch / "v2"), export_tensorboard(trace, scratch / "board")) << seed;
  }
  fs::remove_all(scratch);
  EXPECT_GT(damaged, kRounds / 4);
  EXPECT_GT(with_sinks, kRounds / 2);
}

}  // namespace
}  // namespace whynan
