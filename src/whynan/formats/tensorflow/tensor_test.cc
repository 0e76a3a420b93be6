#include "whynan/formats/tensorflow/tensor.h"

#include <gmock/gmock.h>

#include "whynan/formats/tensorflow/wire.h"
#include "whynan/tensor/walk.h"

namespace whynan::tf {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <class Fill>
std::string proto(DataType type, Shape shape, Fill fill) {
  std::string scratch;
  std::string bytes = encode(Tensor::uninitialized(type, std::move(shape)), scratch).joined();
  wire::Writer out(bytes);
  fill(out);
  return bytes;
}

std::vector<double> values_in(const std::string& bytes) {
  Tensor tensor;
  decode(bytes, tensor);
  std::vector<double> values;
  walk(tensor.view(), tensor.shape, [&](size_t, int64_t offset) {
    values.push_back(load_at(tensor.view(), offset));
    return true;
  });
  return values;
}

TEST(TensorProto, AShortListRepeatsItsLastValue) {
  const auto floats = [](wire::Writer& out) {
    const std::array values = {1.0F, 2.0F};
    out.add_packed_float(5, values.begin(), values.end());
    out.add_float(5, 3);
  };
  EXPECT_THAT(values_in(proto(1, {2, 2}, floats)), ElementsAre(1, 2, 3, 3));
  EXPECT_THAT(values_in(proto(6, {3}, [](wire::Writer& out) { out.add_int32(7, -5); })),
              ElementsAre(-5, -5, -5));
  EXPECT_THAT(values_in(proto(19, {}, [](wire::Writer& out) { out.add_int32(13, 0x3E00); })),
              ElementsAre(1.5));
}

TEST(TensorProto, OneValueFillsAHugeShapeWithoutMemory) {
  Tensor tensor;
  decode(proto(1, {1 << 20, 1 << 20}, [](wire::Writer& out) { out.add_float(5, 7); }), tensor);
  EXPECT_EQ(tensor.owned.size(), 4U);
  EXPECT_THAT(tensor.strides, ElementsAre(0, 0));
}

TEST(TensorProto, OneWithNoValuesReadsAsZeros) {
  for (const DataType type : {1, 2, 3, 14, 18, 19})
    EXPECT_EQ(values_in(proto(type, {784, 10}, [](wire::Writer&) {})), std::vector<double>(7840)) << type;
}

TEST(TensorProto, StringsAreNoValuesOfANumericType) {
  Tensor tensor;
  decode(proto(1, {1000}, [](wire::Writer& out) { out.add_bytes(8, "a"); }), tensor);
  EXPECT_FALSE(tensor.initialized);
}

TEST(TensorProto, BadOnesAreRefused) {
  const auto refused = [](const std::string& bytes, const char* why) {
    EXPECT_THAT([&] { values_in(bytes); }, ThrowsMessage<Error>(HasSubstr(why)));
  };
  const auto two_floats = [](wire::Writer& out) { out.add_bytes(5, std::string(8, 0)); };
  refused(proto(1, {1LL << 40, 1LL << 40}, two_floats), "absurd shape");
  refused(proto(1, {0, -1}, two_floats), "absurd shape");
  refused(proto(1, {1 << 30}, two_floats), "more than 256 MB");
  refused(proto(1, {1}, two_floats), "wrong length");
  refused(proto(1, {2}, [](wire::Writer& out) { out.add_bytes(4, "abc"); }), "wrong length: 3 bytes");
  refused(proto(1, {2}, two_floats).substr(0, 11), "malformed");
}

TEST(TensorProto, EveryTypeHasItsNumberBack) {
  for (int number = 1; number < kDTypeCount; ++number) {
    const auto dtype = static_cast<DType>(number);
    EXPECT_TRUE(!has_data_type(dtype) || dtype_of(data_type_of(dtype) + 100) == dtype) << number;
  }
  EXPECT_EQ(data_type_of(DType::kUInt16), 17);
  EXPECT_THROW(data_type_of(DType::kComplex32), std::invalid_argument);
}

}  // namespace
}  // namespace whynan::tf
