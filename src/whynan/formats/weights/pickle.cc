#include "whynan/formats/weights/pickle.h"

#include <fmt/core.h>

#include <charconv>
#include <cstring>

#include "whynan/formats/weights/blob.h"

namespace whynan::weights::pickle {
namespace {

constexpr size_t kMaxValues = 16'000'000;
constexpr size_t kMaxObjects = 4'000'000;

[[noreturn]] void fail(std::string_view cause) { throw Error(fmt::format("its pickle {}", cause)); }

Value integer(int64_t number) {
  Value value{Value::kInteger};
  value.integer = number;
  return value;
}

Value text(Value::Kind kind, std::string_view characters) {
  if (characters.size() > UINT32_MAX) fail("has a string past the limit of 4 GiB");
  Value value{kind, static_cast<uint32_t>(characters.size())};
  value.characters = characters.data();
  return value;
}

// Little-endian two's complement of any length.
Value long_integer(std::string_view bytes) {
  if (bytes.size() > sizeof(int64_t)) return {Value::kOtherScalar};
  int64_t number = !bytes.empty() && static_cast<uint8_t>(bytes.back()) >= 0x80 ? -1 : 0;
  std::memcpy(&number, bytes.data(), bytes.size());
  return integer(number);
}

Value decimal(std::string_view digits) {
  int64_t number = 0;
  const bool fits = std::from_chars(digits.begin(), digits.end(), number).ec == std::errc();
  return fits ? integer(number) : Value{Value::kOtherScalar};
}

class Machine {
 public:
  explicit Machine(std::string_view bytes) : in_(bytes), size_(bytes.size()) {}

  Pickle run() {
    while (true) {
      if (in_.rest().empty()) fail("is cut short");
      const auto code = in_.number<uint8_t>();
      if (code == '.') break;
      if (!read_scalar(code) && !read_container(code) && !read_call(code) && !read_bookkeeping(code))
        fail(fmt::format("has the unknown opcode {:#04x}", code));
    }
    pickle_.root = pop();
    return std::move(pickle_);
  }

 private:
  bool read_scalar(uint8_t code) {
    switch (code) {
      case 'N':
        return push({});
      case 0x88:
        return push(integer(1));  // NEWTRUE
      case 0x89:
        return push(integer(0));  // NEWFALSE
      case 'K':
        return push(integer(in_.number<uint8_t>()));
      case 'M':
        return push(integer(in_.number<uint16_t>()));
      case 'J':
        return push(integer(in_.number<int32_t>()));
      case 'I':
      case 'L':
        return push(decimal(line()));
      case 0x8a:
        return push(long_integer(counted<uint8_t>()));
      case 0x8b:
        return push(long_integer(counted<uint32_t>()));
      case 'G':  // BINFLOAT
        in_.take(sizeof(double));
        return push({Value::kOtherScalar});
      case 0x8c:
        return push(text(Value::kText, counted<uint8_t>()));
      case 'X':
        return push(text(Value::kText, counted<uint32_t>()));
      case 0x8d:
        return push(text(Value::kText, counted<uint64_t>()));
      case 'U':
      case 'C':
        return push(text(Value::kBytes, counted<uint8_t>()));
      case 'T':
      case 'B':
        return push(text(Value::kBytes, counted<uint32_t>()));
      case 0x8e:
      case 0x96:
        return push(text(Value::kBytes, counted<uint64_t>()));
      default:
        return false;
    }
  }

  bool read_container(uint8_t code) {
    switch (code) {
      case ')':
      case ']':
      case '}':
      case 0x8f:  // EMPTY_SET
        return push(make({}));
      case 0x85:  // TUPLE1 to TUPLE3
      case 0x86:
      case 0x87:
        return push(container_from(last(code - 0x84)));
      case 't':
      case 'l':
      case 0x91:  // FROZENSET
        return push(container_from(pop_mark()));
      case 'd':
        push(container_from(pop_mark()));
        top().object()->is_mapping = true;
        return true;
      case 'a':
        return fill_from(last(1), false);
      case 'e':
      case 0x90:  // ADDITEMS
        return fill_from(pop_mark(), false);
      case 's':
        return fill_from(last(2), true);
      case 'u':
        return fill_from(pop_mark(), true);
      default:
        return false;
    }
  }

  bool read_call(uint8_t code) {
    switch (code) {
      case 'c': {  // GLOBAL
        const Value module = text(Value::kText, line());
        return push(
            make({.kind = Object::kGlobal, .callee = module, .arguments = text(Value::kText, line())}));
      }
      case 0x93:
        return push_pair(Object::kGlobal);
      case 0x92:  // NEWOBJ_EX, whose keywords serve as its state until it gets one
      {
        const Value keywords = pop();
        push_pair(Object::kCall);
        top().object()->state = keywords;
        return true;
      }
      case 'R':
      case 0x81:  // NEWOBJ
        return push_pair(Object::kCall);
      case 'o':  // OBJ: a class, then its arguments
        return push(make({.kind = Object::kCall, .arguments = container_from(pop_mark())}));
      case 'Q':
        return push(make({.kind = Object::kPersistent, .arguments = pop()}));
      case 'b': {  // BUILD
        const Value state = pop();
        if (Object* object = top().object()) object->state = state;
        return true;
      }
      default:
        return false;
    }
  }

  bool read_bookkeeping(uint8_t code) {
    switch (code) {
      case 0x80:  // PROTO
        if (const int protocol = in_.number<uint8_t>(); protocol > 5)
          fail(fmt::format("has the unknown protocol {}", protocol));
        return true;
      case 0x95:  // FRAME
        in_.take(sizeof(uint64_t));
        return true;
      case '(':
        count_value();
        marks_.push_back(stack_.size());
        return true;
      case '0':  // POP
        if (!marks_.empty() && marks_.back() == stack_.size()) {
          marks_.pop_back();
        } else {
          pop();
        }
        return true;
      case '1':  // POP_MARK
        stack_.resize(pop_mark());
        return true;
      case '2':
        return push(top());
      case 0x98:
        return true;  // READONLY_BUFFER
      case 'q':
        return remember(in_.number<uint8_t>());
      case 'r':
        return remember(in_.number<uint32_t>());
      case 0x94:
        return remember(memo_.size());
      case 'h':
        return recall(in_.number<uint8_t>());
      case 'j':
        return recall(in_.number<uint32_t>());
      default:
        return false;
    }
  }

  template <class Count>
  std::string_view counted() {
    return in_.take(in_.number<Count>());
  }
  std::string_view line() {
    const std::string_view text = in_.take(in_.rest().find('\n'));
    in_.take(1);
    return text;
  }

  void count_value() {
    if (++values_ > kMaxValues) fail(fmt::format("is past the limit of {} values", kMaxValues));
  }
  bool push(Value value) {
    count_value();
    stack_.push_back(value);
    return true;
  }
  // Where the last `count` values start.
  [[nodiscard]] size_t last(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) fail("takes from an empty stack");
    return stack_.size() - count;
  }
  [[nodiscard]] Value top() const { return stack_[last(1)]; }
  Value pop() {
    const Value value = top();
    stack_.pop_back();
    return value;
  }
  size_t pop_mark() {
    if (marks_.empty()) fail("lacks a mark");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  Value make(Object object) {
    if (pickle_.objects.size() == kMaxObjects)
      fail(fmt::format("is past the limit of {} objects", kMaxObjects));
    Value value{Value::kObject};
    value.pointer = &pickle_.objects.emplace_back(std::move(object));
    return value;
  }
  bool push_pair(Object::Kind kind) {
    const Value arguments = pop();
    return push(make({.kind = kind, .callee = pop(), .arguments = arguments}));
  }
  void move_items(size_t start, Object& object) {
    object.items.insert(object.items.end(), stack_.begin() + static_cast<ptrdiff_t>(start), stack_.end());
    stack_.resize(start);
  }
  Value container_from(size_t start) {
    const Value container = make({});
    move_items(start, *container.pointer);
    return container;
  }
  bool fill_from(size_t start, bool is_mapping) {
    Object* object = stack_[last(stack_.size() - start + 1)].object();
    if (object == nullptr) fail("adds items to what is no container");
    object->is_mapping = is_mapping;
    move_items(start, *object);
    return true;
  }

  bool remember(size_t slot) {
    // Picklers count their slots up from 0, so the memo never outgrows the pickle.
    if (slot >= std::min(size_, kMaxValues)) fail("has a memo index out of range");
    for (; slot >= memo_.size(); memo_.emplace_back()) count_value();
    memo_[slot] = top();
    return true;
  }
  bool recall(size_t slot) {
    if (slot >= memo_.size()) fail("recalls what it never stored");
    return push(memo_[slot]);
  }

  Cursor in_;
  size_t size_;
  size_t values_ = 0;
  Pickle pickle_;
  // A vector would need three times the memory as it grows.
  std::deque<Value> stack_;
  std::deque<size_t> marks_;
  std::deque<Value> memo_;
};

const Object* of_kind(const Value& value, Object::Kind kind) {
  return value.object() != nullptr && value.pointer->kind == kind ? value.pointer : nullptr;
}

}  // namespace

std::span<const Value> Value::items() const {
  return object() != nullptr ? std::span<const Value>(pointer->items) : std::span<const Value>();
}
Value Value::callee() const { return of_kind(*this, Object::kCall) != nullptr ? pointer->callee : Value(); }
Value Value::arguments() const { return object() != nullptr ? pointer->arguments : Value(); }
Value Value::state() const { return object() != nullptr ? pointer->state : Value(); }
std::string_view Value::module() const {
  return of_kind(*this, Object::kGlobal) != nullptr ? pointer->callee.text() : "";
}
std::string_view Value::name() const {
  return of_kind(*this, Object::kGlobal) != nullptr ? pointer->arguments.text() : "";
}

Pickle read(std::string_view bytes) { return Machine(bytes).run(); }

}  // namespace whynan::weights::pickle
