#include "fuzz/mutator.h"

#include <array>
#include <limits>
#include <random>

#include "whynan/formats/tensorflow/wire.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace whynan::fuzz {
namespace {

struct Field {
  uint32_t number = 0;
  wire::Type type = wire::Type::varint;
  uint64_t bits = 0;
  std::string bytes;
};

// None if it is no message.
std::vector<Field> fields_of(std::string_view message) try {
  std::vector<Field> fields;
  wire::read(message, [&](uint32_t, wire::Reader& in) {
    Field& field = fields.emplace_back(Field{in.tag(), in.wire_type()});
    if (field.type == wire::Type::varint) field.bits = in.get_uint64();
    if (field.type == wire::Type::fixed32) field.bits = in.get_fixed32();
    if (field.type == wire::Type::fixed64) field.bits = in.get_fixed64();
    if (field.type == wire::Type::length_delimited) field.bytes = in.get_bytes();
  });
  return fields;
} catch (const Error&) {
  return {};
}

std::string message_of(const std::vector<Field>& fields) {
  std::string message;
  wire::Writer out(message);
  for (const Field& field : fields) {
    if (field.type == wire::Type::varint) out.add_uint64(field.number, field.bits);
    if (field.type == wire::Type::fixed32) out.add_fixed32(field.number, static_cast<uint32_t>(field.bits));
    if (field.type == wire::Type::fixed64) out.add_fixed64(field.number, field.bits);
    if (field.type == wire::Type::length_delimited) out.add_bytes(field.number, field.bytes);
  }
  return message;
}

class Mutator {
 public:
  explicit Mutator(uint32_t seed) : random_(seed) {}

  void change(Input& input) {
    if (input.size() > kPartsForOneChange && one_in(8)) return drop_many(input);
    if (rearranged(input)) return;
    for (size_t changes = 1 + below(1 + input.size() / kPartsForOneChange); changes > 0; --changes) {
      Part& part = input[below(input.size())];
      one_in(16) ? change_bytes(part.name) : change_message(part.bytes);
    }
  }

 private:
  // A long input is slow to run, so each run tries more changes, or leads to a shorter one.
  static constexpr size_t kPartsForOneChange = 16;

  void drop_many(Input& input) {
    const size_t first = 1 + below(input.size() - 1);
    const auto start = input.begin() + static_cast<ptrdiff_t>(first);
    input.erase(start, start + static_cast<ptrdiff_t>(1 + below(input.size() - first)));
  }

  size_t below(size_t count) { return random_() % count; }
  bool one_in(size_t count) { return below(count) == 0; }

  uint64_t edge_integer() {
    if (one_in(3)) return below(32);
    const uint64_t near_power = (uint64_t{1} << (one_in(3) ? 63 : below(64))) + below(3) - 1;
    return one_in(4) ? -near_power : near_power;
  }

  double edge_real() {
    using Limits = std::numeric_limits<double>;
    constexpr std::array kEdges = {Limits::infinity(), Limits::quiet_NaN(), Limits::max(),
                                   Limits::denorm_min()};
    const double value = one_in(2) ? kEdges[below(kEdges.size())] : static_cast<double>(edge_integer());
    return one_in(3) ? -value : value;
  }

  template <class Item>
  bool rearranged(std::vector<Item>& items) {
    if (!one_in(8)) return false;
    const auto chosen = items.begin() + static_cast<ptrdiff_t>(below(items.size()));
    Item item = *chosen;
    if (!one_in(3)) items.erase(chosen);
    if (!one_in(3))
      items.insert(items.begin() + static_cast<ptrdiff_t>(below(items.size() + 1)), std::move(item));
    return true;
  }

  // As a number may be stored: in decimal, as a varint, or as eight bytes of an integer or a double.
  void plant_number(std::string& bytes) {
    const size_t at = below(bytes.size());
    const size_t digit = bytes.find_first_of("0123456789", at);
    const uint64_t bits = one_in(4) ? std::bit_cast<uint64_t>(edge_real()) : edge_integer();
    if (digit != std::string::npos && one_in(2)) {
      bytes.replace(digit, bytes.find_first_not_of("0123456789", digit) - digit,
                    std::to_string(static_cast<int64_t>(bits)));
    } else if (one_in(2)) {
      std::string varint;
      protozero::add_varint_to_buffer(&varint, bits);
      bytes.replace(at, 1, varint);
    } else {
      bytes.replace(one_in(2) ? at : at / 8 * 8, sizeof bits, reinterpret_cast<const char*>(&bits),
                    sizeof bits);
    }
  }

  void change_bytes(std::string& bytes) {
    constexpr size_t kMaxGrowth = 64;
    if (!bytes.empty() && one_in(3)) return plant_number(bytes);
    const size_t size = bytes.size();
    bytes.resize(size + kMaxGrowth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
  }

  void change_field(Field& field) {
    if (field.type == wire::Type::length_delimited) return change_message(field.bytes);
    field.bits = field.type == wire::Type::fixed64 ? std::bit_cast<uint64_t>(edge_real()) : edge_integer();
  }

  void change_message(std::string& message) {
    constexpr size_t kFieldNumbers = 22;
    std::vector<Field> fields = fields_of(message);
    if (fields.empty() || one_in(16)) return change_bytes(message);
    if (!rearranged(fields)) {
      Field& field = fields[below(fields.size())];
      if (one_in(8)) {
        // A field that is zero is not stored, so only a new one can set it.
        Field added = one_in(2) ? field : Field{.bits = edge_integer()};
        added.number = static_cast<uint32_t>(1 + below(kFieldNumbers));
        fields.push_back(std::move(added));
      } else {
        change_field(field);
      }
    }
    message = message_of(fields);
  }

  std::mt19937 random_;
};

}  // namespace

void mutate(Input& input, uint32_t seed) {
  if (input.empty()) input.emplace_back();
  Mutator(seed).change(input);
}

}  // namespace whynan::fuzz
