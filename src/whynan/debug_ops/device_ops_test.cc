#include <random>

#include "whynan/debug_ops/ops.h"
#include "whynan/formats/tfdbg/summary_vectors.h"
#include "whynan/health/device/backends_test.h"
#include "whynan/health/device/prober.h"

namespace whynan::tfdbg {
namespace {

class V2Modes : public testing::OnEachBackend {
 protected:
  std::string spelled(const TensorView& input, Mode mode, DType output_dtype) {
    std::string vector(VectorRecipe::kMaxSlots * sizeof(double), '?');
    void* output = upload(vector.data(), vector.size());
    const VectorRecipe recipe = v2_recipe(mode, 7, tf::data_type_of(input.dtype), input.shape,
                                          element_count(input.shape), output_dtype);
    if (is_cuda()) {
      EXPECT_EQ(enqueue_numeric_summary_v2(input, mode, 7, output_dtype, output, nullptr), recipe.size);
    } else {
      device::Prober(backend(), 1).add({}, input, recipe, output);
    }
    download(vector.data(), output, vector.size());
    return vector.substr(0, recipe.size * info(output_dtype).size);
  }
};
WHYNAN_ON_EACH_BACKEND(V2Modes);

TEST_P(V2Modes, TheDeviceWritesWhatTheCpuReturns) {
  std::mt19937 random(3);
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                            DType::kFloat8E4M3FN, DType::kFloat8E5M2, DType::kInt16}) {
    for (const Shape& shape : {Shape{0, 3}, Shape{1, 2}, Shape{3, 40'000}}) {
      const Shape strides = {0, info(dtype).size};
      std::vector<uint8_t> bytes(shape[1] * info(dtype).size);
      for (uint8_t& byte : bytes) byte = random() % 3 == 0 ? 0 : random();
      const TensorView input{upload(bytes), dtype, shape, strides, Device::kCuda};
      for (const int mode : {2, 3, 4, 5, 8}) {
        const DType output_dtype = random() % 2 == 0 ? DType::kFloat32 : DType::kFloat64;
        const tf::Tensor wanted =
            numeric_summary_v2(TensorView{bytes.data(), dtype, shape, strides}, Mode{mode}, 7, output_dtype);
        EXPECT_EQ(spelled(input, Mode{mode}, output_dtype), wanted.owned) << info(dtype).name << " " << mode;
      }
    }
  }
}

}  // namespace
}  // namespace whynan::tfdbg
